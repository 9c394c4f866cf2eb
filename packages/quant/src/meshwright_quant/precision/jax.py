"""Sets an NNX module's compute dtype, through the attributes that Flax's layers have for it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright import UsageError
from meshwright.interfaces import Policy
from meshwright.modules.jax import wrap_call
from meshwright_quant.precision.policy import cast_tree

_LAYER_HOMES = ("flax.nnx.nn.", "meshwright_layers.", "meshwright_quant.")


def check(policy: Policy) -> None:
    if "float64" in (policy.params, policy.output) and jnp.result_type(float) != jnp.float64:
        raise UsageError('JAX has f64 only in its 64-bit mode. First call jax.config.update("jax_enable_x64", True).')


def compute_in(model: Any, policy: Policy) -> dict[str, str]:
    """By path, the `dtype` attributes that stay as they are, and why."""
    is_wide = policy.compute in ("float32", "float64")
    kept = {}
    for path, module in nnx.iter_modules(model):
        attributes = vars(module)
        if "dtype" in attributes:
            if reason := _reason_to_keep(module, attributes["dtype"]):
                kept[".".join(map(str, (*path, "dtype")))] = reason
            else:
                module.dtype = jnp.dtype(policy.compute)  # type: ignore[attr-defined]
        # By default JAX takes f32 products in TF32 on a GPU, and in bf16 on a TPU.
        if is_wide and "precision" in attributes and (attributes["precision"] is None or _is_known(module)):
            module.precision = jax.lax.Precision.HIGHEST  # type: ignore[attr-defined]
    if callable(model) and (is_wide or policy.output != policy.compute):
        model.meshwright_policy = policy
        wrap_call(model, _call)
    return kept


def _reason_to_keep(module: Any, dtype: Any) -> str | None:
    """By Flax's convention, None leaves the dtype of a module's computation open."""
    if dtype is None:
        return None
    if not _is_known(module):
        return "the module's own choice; with None it would take the products' dtype"
    return None if jnp.issubdtype(dtype, jnp.floating) else "no real floating dtype"


def _is_known(module: Any) -> bool:
    """Whether it is one of Flax's layers or of ours, whose `dtype` and `precision` are those of their computation."""
    return any(kind.__module__.startswith(_LAYER_HOMES) for kind in type(module).__mro__)


def _call(model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Products that the model writes out itself are in full precision too."""
    policy = model.meshwright_policy
    if policy.compute in ("float32", "float64"):
        with jax.default_matmul_precision("highest"):
            result = call(model, *args, **kwargs)
    else:
        result = call(model, *args, **kwargs)
    return result if policy.output == policy.compute else cast_tree(result, policy.output)
