"""The passes as a `custom_vjp`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from meshwright.arrays.jax import exact, stowed, unstowed, varying_alike
from meshwright.kernels.custom_vjp import CustomVJP


@jax.tree_util.register_static
class _Wanted(tuple[bool, ...]):
    """Which arrays are being differentiated. It passes to the backward pass as a constant."""


def apply(passes: CustomVJP, options: Any, arrays: tuple[Any, ...]) -> Any:
    arrays = tuple(None if x is None else jnp.asarray(x) for x in arrays)
    if passes.backward is None:
        return passes.forward(options, *jax.lax.stop_gradient(arrays))
    return _both(passes, options, *varying_alike(arrays, arrays))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _both(passes: CustomVJP, options: Any, *arrays: Any) -> Any:
    return passes.forward(options, *arrays)[: passes.shown]


def _forward(passes: CustomVJP, options: Any, *primals: Any) -> Any:
    arrays = [x and x.value for x in primals]
    wanted = _Wanted(x is not None and x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating) for x in primals)
    results = [checkpoint_name(y, passes.name) for y in passes.forward(passes.for_gradients(options, wanted), *arrays)]
    return results[: passes.shown], (wanted, stowed(passes.keep(wanted, results, arrays)))


def _backward(passes: CustomVJP, options: Any, kept: Any, cotangents: Any) -> Any:
    wanted, arrays = unstowed(kept)
    cotangents = [jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in cotangents]
    with exact(cotangents[0]):
        gradients = iter(passes.gradients(passes.for_gradients(options, wanted), wanted, *cotangents, *arrays))
    return tuple(next(gradients) if needed else None for needed in wanted)


_both.defvjp(_forward, _backward, symbolic_zeros=True)
