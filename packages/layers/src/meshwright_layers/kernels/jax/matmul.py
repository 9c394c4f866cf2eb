"""XLA's own matmul."""

from jax import Array

from meshwright_layers.kernels.jax.linear import linear


def matmul(x: Array, weight: Array, *, transposed: bool) -> Array:
    return linear(x, weight.T if transposed else weight)
