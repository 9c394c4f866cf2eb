"""The dense matmul in JAX, for a weight that is one layer of a stack."""

import math

import jax.numpy as jnp
from jax import Array

from meshwright.arrays.stacks import layer_of
from meshwright_kernels_cpu.kernels.dense_matmul import MAX_ROWS
from meshwright_kernels_cpu.launching import Output, launch


def matmul(x: Array, weight: Array, *, transposed: bool) -> Array:
    """Many rows, another dtype and a transposed weight take XLA's own matmul."""
    layer = layer_of(weight)
    has_few_rows = 0 < math.prod(x.shape[:-1]) <= MAX_ROWS and 0 not in weight.shape
    if layer is None or transposed or not (has_few_rows and weight.dtype == jnp.float32):
        return x @ (weight if transposed else weight.T).astype(x.dtype)
    inputs = x, layer.stack, layer.number.astype(jnp.int32).reshape(1)
    y: Array = launch("multiply_dense", inputs, [Output((*x.shape[:-1], len(weight)), x.dtype)], as_rows=True)[0]
    return y
