"""Sets an NNX module's compute dtype, through the attributes that Flax's layers have for it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright import UsageError
from meshwright.interfaces import Policy
from meshwright.modules.jax import wrap_call
from meshwright.modules.keys import Key
from meshwright_quant.precision.policy import cast_tree

_KNOWN_LAYER_MODULES = ("flax.nnx.nn.", "meshwright_layers.", "meshwright_quant.")
_FULL_PRECISION = ("float32", "float64")
_POLICY = Key[Policy]("policy")


def check(policy: Policy) -> None:
    if "float64" in (policy.params, policy.output) and jnp.result_type(float) != jnp.float64:
        raise UsageError('JAX has f64 only in its 64-bit mode. First call jax.config.update("jax_enable_x64", True).')


def set_compute_dtype(model: Any, policy: Policy) -> dict[str, str]:
    """Returns, by path, the `dtype` attributes that stay as they are, and why."""
    is_full_precision = policy.compute in _FULL_PRECISION
    unchanged = {}
    for path, module in nnx.iter_modules(model):
        attributes = vars(module)
        if "dtype" in attributes:
            if reason := _reason_to_keep(module, attributes["dtype"]):
                unchanged[".".join(map(str, (*path, "dtype")))] = reason
            else:
                module.dtype = jnp.dtype(policy.compute)  # type: ignore[attr-defined]
        # By default JAX takes f32 matmuls in TF32 on a GPU, and in bf16 on a TPU.
        if is_full_precision and _has_open_precision(module):
            module.precision = jax.lax.Precision.HIGHEST  # type: ignore[attr-defined]
    if callable(model) and (is_full_precision or policy.output != policy.compute):
        _POLICY.set(model, policy)
        wrap_call(model, _call)
    return unchanged


def _reason_to_keep(module: Any, dtype: Any) -> str | None:
    """By Flax's convention, None leaves the dtype of a module's computation open."""
    if dtype is None:
        return None
    if not _is_known_layer(module):
        return "the module's own choice; with None it would take the products' dtype"
    return None if jnp.issubdtype(dtype, jnp.floating) else "no real floating dtype"


def _has_open_precision(module: Any) -> bool:
    attributes = vars(module)
    return "precision" in attributes and (attributes["precision"] is None or _is_known_layer(module))


def _is_known_layer(module: Any) -> bool:
    """Whether it is one of Flax's layers or of ours, whose `dtype` and `precision` are those of their computation."""
    return any(base.__module__.startswith(_KNOWN_LAYER_MODULES) for base in type(module).__mro__)


def _call(model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Matmuls that the model writes out itself are in full precision too."""
    policy = _POLICY.of(model)
    if policy.compute in _FULL_PRECISION:
        with jax.default_matmul_precision("highest"):
            result = call(model, *args, **kwargs)
    else:
        result = call(model, *args, **kwargs)
    return result if policy.output == policy.compute else cast_tree(result, policy.output)
