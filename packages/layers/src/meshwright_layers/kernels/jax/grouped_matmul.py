"""Grouped matmul as XLA's ragged dot. A quantized weight is dequantized again in the backward pass."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from meshwright import QuantizedArray


def grouped_matmul(x: Array, weight: Any, sizes: Array) -> Any:
    if not isinstance(weight, QuantizedArray):
        return _ragged(x, weight.astype(x.dtype), sizes)

    @jax.checkpoint
    def dequantize_and_multiply(x: Array, weight: QuantizedArray, sizes: Array) -> Array:
        dense = jax.lax.stop_gradient(weight.dequantize(x.dtype))
        return _ragged(x, dense, sizes)

    return dequantize_and_multiply(x, weight, sizes)


def _ragged(x: Array, weight: Array, sizes: Array) -> Array:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    precision = "highest" if x.dtype == wide else "default"
    # What XLA leaves in the rows after the last group is not specified, in either pass.
    in_a_group = (jnp.arange(x.shape[0]) < sizes.sum())[:, None]
    y = jax.lax.ragged_dot(jnp.where(in_a_group, x, 0), weight.mT, sizes.astype(jnp.int32), precision, wide)
    return jnp.where(in_a_group, y, 0).astype(x.dtype)
