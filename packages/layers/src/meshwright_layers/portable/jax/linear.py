"""A dense product whose backward pass also takes half-precision products.

Differentiated by JAX, a product with an f32 result has f32 cotangents, and so slow f32 products.
"""

from typing import Any

import jax
from jax import Array

from meshwright.arrays.jax import contract


def linear(x: Array, weight: Array) -> Array:
    """x @ weight.T, in the dtype of `x`."""
    y: Array = _product(x.reshape(-1, x.shape[-1]), weight.astype(x.dtype))
    return y.reshape(*x.shape[:-1], weight.shape[0])


@jax.custom_vjp
def _product(x: Array, weight: Array) -> Array:
    return contract("ti,oi->to", x, weight).astype(x.dtype)


def _backward(saved: tuple[Array, Array], dy: Array) -> Any:
    x, weight = saved
    return contract("to,oi->ti", dy, weight).astype(x.dtype), contract("to,ti->oi", dy, x).astype(x.dtype)


_product.defvjp(lambda x, weight: (_product(x, weight), (x, weight)), _backward)
