"""XLA's ragged product. A quantized weight is dequantized again in the backward pass."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from meshwright import QuantizedArray


def grouped_matmul(x: Array, weight: Any, sizes: Array) -> Any:
    if isinstance(weight, QuantizedArray):
        return jax.checkpoint(lambda x, w, sizes: _ragged(x, jax.lax.stop_gradient(w.dequantize(x.dtype)), sizes))(
            x, weight, sizes
        )
    return _ragged(x, weight.astype(x.dtype), sizes)


def _ragged(x: Array, weight: Array, sizes: Array) -> Array:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    precision = "highest" if x.dtype == wide else "default"
    # What XLA leaves in the rows after the last group is not specified, in either pass.
    inside = (jnp.arange(x.shape[0]) < sizes.sum())[:, None]
    y = jax.lax.ragged_dot(jnp.where(inside, x, 0), weight.mT, sizes.astype(jnp.int32), precision, wide)
    return jnp.where(inside, y, 0).astype(x.dtype)
