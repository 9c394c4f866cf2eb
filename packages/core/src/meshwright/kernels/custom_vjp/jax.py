"""A `CustomVJP` as a `jax.custom_vjp`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from meshwright.arrays.jax import bf16_as_bits, bf16_from_bits, exact, match_varying_axes, named_as_bits
from meshwright.kernels.custom_vjp import CustomVJP


@jax.tree_util.register_static
class _Wanted(tuple[bool, ...]):
    """Which arrays are being differentiated. It reaches the backward pass as a constant."""


def apply(vjp: CustomVJP, options: Any, arrays: tuple[Any, ...]) -> Any:
    arrays = tuple(None if x is None else jnp.asarray(x) for x in arrays)
    if vjp.backward is None:
        return vjp.forward(options, *jax.lax.stop_gradient(arrays))
    return _call(vjp, options, *match_varying_axes(arrays, arrays))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _call(vjp: CustomVJP, options: Any, *arrays: Any) -> Any:
    return vjp.forward(options, *arrays)[: vjp.num_outputs]


def _forward(vjp: CustomVJP, options: Any, *primals: Any) -> Any:
    arrays = [None if x is None else x.value for x in primals]
    wanted = _Wanted(x is not None and x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating) for x in primals)
    results = vjp.forward(vjp.for_gradients(options, wanted), *arrays)
    results = [named_as_bits(y, vjp.name) for y in results]
    residuals = (wanted, bf16_as_bits(vjp.keep(wanted, results, arrays)))
    return results[: vjp.num_outputs], residuals


def _backward(vjp: CustomVJP, options: Any, residuals: Any, grad_outputs: Any) -> Any:
    wanted, saved = bf16_from_bits(residuals)
    grad_outputs = [jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in grad_outputs]
    with exact(grad_outputs[0]):
        gradients = iter(vjp.gradients(vjp.for_gradients(options, wanted), wanted, *grad_outputs, *saved))
    return tuple(next(gradients) if needed else None for needed in wanted)


_call.defvjp(_forward, _backward, symbolic_zeros=True)
