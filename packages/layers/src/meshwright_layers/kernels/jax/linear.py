"""A dense matmul whose backward pass also multiplies in half precision.

Differentiated by JAX, a matmul with an f32 result has f32 cotangents, and so slow f32 matmuls.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshwright.arrays.jax import is_bf16_on_a_cpu, wide_einsum


def linear(x: Array, weight: Array) -> Array:
    """x @ weight.T, in the dtype of `x`."""
    y: Array = _matmul(x, weight.astype(x.dtype))
    return y


# It reshapes inside, so that layers which share an input save one array for the backward pass.
@jax.custom_vjp
def _matmul(x: Array, weight: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    y: Array
    if len(rows) == 1 and is_bf16_on_a_cpu(x):  # For one row, XLA would first copy the whole weight to f32.
        y = lax.optimization_barrier(wide_einsum("ti,oi->to", jnp.pad(rows, ((0, 1), (0, 0))), weight))[:1]
    else:
        y = wide_einsum("ti,oi->to", rows, weight)
    return y.astype(x.dtype).reshape(*x.shape[:-1], weight.shape[0])


def _forward(x: Array, weight: Array) -> Any:
    return _matmul(x, weight), (x, weight)


def _backward(saved: tuple[Array, Array], dy: Array) -> Any:
    x, weight = saved
    rows = x.reshape(-1, x.shape[-1])
    dy = dy.reshape(-1, dy.shape[-1])
    dx = wide_einsum("to,oi->ti", dy, weight).reshape(x.shape).astype(x.dtype)
    d_weight = wide_einsum("to,ti->oi", dy, rows).astype(x.dtype)
    return dx, d_weight


_matmul.defvjp(_forward, _backward)
