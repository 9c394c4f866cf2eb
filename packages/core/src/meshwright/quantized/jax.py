"""Keeps XLA from dequantizing a weight long before it is needed."""

from dataclasses import replace
from typing import Any

import jax

from meshwright.arrays.jax import add_dependency
from meshwright.quantized import QuantizedArray

__all__ = ["delay_dequantization"]


def delay_dequantization(x: jax.Array, weight: Any) -> Any:
    """Delay a weight's dequantization until XLA has computed another array. The values stay the same.

    On a CPU, XLA removes barriers before it orders the work, and then starts all that is ready: it would dequantize
    every layer at once. So there the scales are made to depend on an element of `x`.

    Args:
        x: What must be computed first, such as the layer's input.
        weight: A `QuantizedArray`. Anything else is returned as it is.
    """
    if not isinstance(weight, QuantizedArray):
        return weight
    if weight.extras:  # XLA would otherwise subtract zero points, or gather them, before it has the scales.
        weight = replace(weight, extras={name: add_dependency(x, extra) for name, extra in weight.extras.items()})
    if weight.scale_table is None:
        return replace(weight, scales=add_dependency(x, weight.scales))
    return replace(weight, scale_table=add_dependency(x, weight.scale_table))
