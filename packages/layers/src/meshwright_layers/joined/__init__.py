"""Linear layers that share an input, and their adapters, as one product.

The layers' weights, dequantized or cast, are written under one another into one matrix that lasts for the product.
Each adapter's A is more rows of it, and its B is multiplied into the result. The backward pass keeps the input once,
and no copy of any weight.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from meshwright import QuantizedArray
from meshwright.arrays import Array, namespace
from meshwright.ops._adapter_gradients import adapter_gradients, scaled
from meshwright.ops._dequantize import dequantize

# With fewer, writing the matrix would cost more than it saves. An accelerator multiplies far faster than it copies.
_FEWEST_ON_A_CPU, _FEWEST_ELSEWHERE = 128, 4096


class Projection(NamedTuple):
    """x @ weight.T + bias + scale * (x @ a.T) @ b.T. JAX would trace a scale, so there it is a part of `b`."""

    weight: Array | QuantizedArray
    bias: Array | None = None
    a: Array | None = None
    b: Array | None = None
    scale: float | None = None


def has_many_rows(x: Array) -> bool:
    rows: int = math.prod(x.shape[:-1])
    return rows >= _FEWEST_ON_A_CPU and (rows >= _FEWEST_ELSEWHERE or namespace(x).device_kind(x) == "cpu")


def is_worth_joining(x: Array, projections: Sequence[Projection | None], *, even_alone: bool = False) -> bool:
    """A TPU's kernel reads quantized weights faster than they can be written out."""
    for it in projections:
        if it is None or it.weight.shape[-1] != x.shape[-1] or len(it.weight.shape) != 2:
            return False
        if isinstance(it.weight, QuantizedArray) and namespace(x).device_kind(x) == "tpu":
            return False
    return even_alone or len(projections) > 1 or projections[0].a is not None  # type: ignore[union-attr]


def forward(own: Any, x: Array, projections: Sequence[Projection]) -> tuple[list[Array], Array]:
    """Each layer's output for the rows `x`, and their products with every A, side by side, which pass through `own`."""
    xp, weights = namespace(x), [it.weight for it in projections]
    downs = [it.a for it in projections if it.a is not None]
    joint = xp.product(x, dequantize(*weights, *downs, dtype=x.dtype), "nt")
    *parts, low = _columns(joint, [*(it.shape[0] for it in weights), sum(a.shape[0] for a in downs)])
    low, outputs = own(low, x.dtype), []
    for y, ranks, it in zip(parts, _columns(low, _ranks(projections)), projections, strict=True):
        if it.b is not None:
            y = xp.added(y, ranks, xp.astype(scaled(it.b, it.scale), x.dtype, copy=False), "nt")
        outputs.append(xp.astype(y if it.bias is None else y + xp.astype(it.bias, y.dtype), x.dtype, copy=False))
    return outputs, low


def backward(
    slopes: Sequence[Array], x: Array, low: Array, projections: Sequence[Projection], wanted: Any
) -> tuple[Array, list[Projection]]:
    """The gradients of the input and of the layers. `wanted` has the same form, with booleans."""
    xp, dtype, dx, found, adapters = namespace(low), low.dtype, None, [], []
    for dy, it, wants in zip(slopes, projections, wanted[1], strict=True):
        if wanted[0]:
            is_ready = not isinstance(it.weight, QuantizedArray) and it.weight.dtype == dtype
            dx = xp.added(dx, dy, it.weight if is_ready else dequantize(it.weight, dtype=dtype))
        d_bias = xp.sum(dy, axis=0, dtype=it.bias.dtype) if wants.bias and it.bias is not None else None
        found.append(Projection(xp.product(dy, x, "tn") if wants.weight else None, d_bias))
        adapters += [] if it.a is None else [dy, it.a, it.b]
    if adapters:
        scales = [1.0 if it.scale is None else it.scale for it in projections if it.a is not None]
        dx, *rest = adapter_gradients(low, x, dx, *adapters, scales=scales)
        found = [
            own if it.a is None else Projection(own.weight, own.bias, rest.pop(0), rest.pop(0))
            for own, it in zip(found, projections, strict=True)
        ]
    return dx, found


def _ranks(projections: Sequence[Projection]) -> list[int]:
    return [0 if it.a is None else it.a.shape[0] for it in projections]


def _columns(x: Array, widths: list[int]) -> list[Array]:
    return [x[:, start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]
