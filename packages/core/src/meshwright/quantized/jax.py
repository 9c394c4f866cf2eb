"""Keeps XLA from dequantizing a weight long before it is needed."""

from dataclasses import replace
from typing import Any

import jax

from meshwright.arrays.jax import depending_on
from meshwright.quantized import QuantizedArray

__all__ = ["not_before"]


def not_before(x: jax.Array, weight: Any) -> Any:
    """The same weight. If it is quantized, XLA cannot dequantize it until it has computed `x`.

    On a CPU, XLA removes barriers before it orders the work, and then starts all that is ready: it would dequantize
    every layer at once. So there the scales are made to depend on an element of `x`.
    """
    if not isinstance(weight, QuantizedArray):
        return weight
    if weight.scale_table is None:
        return replace(weight, scales=depending_on(x, weight.scales))
    return replace(weight, scale_table=depending_on(x, weight.scale_table))
