"""Linear layers that share an input, and their adapters, as one op.

A weight is dequantized or cast for its product alone, so the backward pass keeps the input once, and no copy of any
weight. On a CPU the weights are written under one another for one product, with each adapter's A as more rows. An
accelerator multiplies far faster than it copies, so there each weight has its own product, which adds to its adapter's.
A quantized weight is written out anyway, and takes its adapter in on the way. That sum is rounded once, as a weight
that trains in mixed precision is.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from meshwright import QuantizedArray
from meshwright.arrays import Array, namespace
from meshwright.kernels.adapters import LOW_RANK, narrowed, scaled, stacked
from meshwright.ops import adapter_gradients
from meshwright.quantized import dequantize

# With fewer, writing a weight out would cost more than it saves.
_FEWEST_ROWS = 128


class Projection(NamedTuple):
    """x @ weight.T + bias + scale * (x @ a.T) @ b.T. JAX would trace a scale, so there it is a part of `b`."""

    weight: Array | QuantizedArray
    bias: Array | None = None
    a: Array | None = None
    b: Array | None = None
    scale: float | None = None


def has_many_rows(x: Array) -> bool:
    rows: int = math.prod(x.shape[:-1])
    return rows >= _FEWEST_ROWS


def takes_one_product(x: Array) -> bool:
    return bool(namespace(x).device_kind(x) == "cpu")


def is_worth_joining(x: Array, projections: Sequence[Projection | None], *, even_alone: bool = False) -> bool:
    layers = [it for it in projections if it is not None and it.weight.shape[1:] == x.shape[-1:]]
    if len(layers) < len(projections):
        return False
    device = namespace(x).device_kind(x)
    is_quantized = any(isinstance(it.weight, QuantizedArray) for it in layers)
    if device == "tpu":
        if is_quantized:  # Its kernel reads them faster than they can be written out.
            return False
    elif device != "cpu" and not is_quantized:  # A GPU then keeps no cast weight, and writes a gradient in f32 at once.
        return True
    return even_alone or len(layers) > 1 or layers[0].a is not None


def forward(own: Any, x: Array, projections: Sequence[Projection]) -> tuple[list[Array], Array]:
    """Each layer's output for the rows `x`, and their products with every A, side by side, which pass through `own`."""
    xp = namespace(x)
    products, low = (_in_one_product if takes_one_product(x) else _in_their_own_products)(own, x, projections)
    outputs = [
        xp.astype(y if it.bias is None else y + xp.astype(it.bias, y.dtype), x.dtype, copy=False)
        for y, it in zip(products, projections, strict=True)
    ]
    return outputs, low


def _in_one_product(own: Any, x: Array, projections: Sequence[Projection]) -> tuple[list[Array], Array]:
    xp = namespace(x)
    weights = [it.weight for it in projections]
    downs = [it.a for it in projections if it.a is not None]
    joint = xp.gemm(x, dequantize(*weights, *downs, dtype=x.dtype), "nt")
    *parts, low = _columns(joint, [*(it.shape[0] for it in weights), sum(a.shape[0] for a in downs)])
    low = own(low, x.dtype)
    products = []
    for y, ranks, it in zip(parts, _columns(low, _ranks(projections)), projections, strict=True):
        if it.b is not None:
            y = xp.gemm_add(y, ranks, xp.astype(scaled(it.b, it.scale), x.dtype, copy=False), "nt")
        products.append(y)
    return products, low


def _in_their_own_products(own: Any, x: Array, projections: Sequence[Projection]) -> tuple[list[Array], Array]:
    xp = namespace(x)
    adapted = [it for it in projections if it.a is not None]
    low = own(xp.gemm(x, stacked([it.a for it in adapted], x.dtype), "nt") if adapted else x[:, :0], x.dtype)
    if _are_merged(x, projections):
        return [xp.gemm(x, _merged(it, x.dtype), "nt") for it in projections], low
    products = []
    ups = []
    if adapted:
        ups = narrowed([it.b for it in adapted], [it.scale for it in adapted], x.dtype)
    for ranks, it in zip(_columns(low, _ranks(projections)), projections, strict=True):
        update = None if it.b is None else xp.gemm(ranks, ups.pop(0), "nt")
        products.append(xp.gemm_add(update, x, _dense(it.weight, x.dtype), "nt"))
    return products, low


def backward(
    slopes: Sequence[Array], x: Array, low: Array, projections: Sequence[Projection], wanted: Any
) -> tuple[Array, list[Projection]]:
    """The gradients of the input and of the layers. `wanted` has the same form, with booleans."""
    xp = namespace(low)
    are_merged = _are_merged(low, projections)

    def through_weights(dx: Array | None) -> Array | None:
        if wanted[0]:
            for dy, it in zip(slopes, projections, strict=True):
                dx = xp.gemm_add(dx, dy, _merged(it, low.dtype) if are_merged else _dense(it.weight, low.dtype))
        return dx

    # The narrow product is bound by memory. Where it comes first it only writes, and the wide ones hide the sums.
    dx = through_weights(None) if takes_one_product(low) else None
    adapted = [(dy, it) for dy, it in zip(slopes, projections, strict=True) if it.a is not None]
    of_adapters: list[Array] = []
    if adapted:
        arrays = [array for dy, it in adapted for array in (dy, it.a, it.b)]
        scales = [1.0 if it.scale is None else it.scale for _, it in adapted]
        of_adapters += adapter_gradients(low, x, dx, *arrays, scales=scales, for_input=not are_merged)
        dx = None if are_merged else of_adapters.pop(0)
    if not takes_one_product(low):
        dx = through_weights(dx)
    found = []
    for dy, it, wants in zip(slopes, projections, wanted[1], strict=True):
        d_weight = xp.gemm_as(it.weight.dtype, dy, x, "tn") if wants.weight else None  # type: ignore[union-attr]
        d_bias = xp.sum(dy, axis=0, dtype=it.bias.dtype) if wants.bias and it.bias is not None else None
        d_adapter = () if it.a is None else (of_adapters.pop(0), of_adapters.pop(0))
        found.append(Projection(d_weight, d_bias, *d_adapter))
    return dx, found


def _are_merged(x: Array, projections: Sequence[Projection]) -> bool:
    return not takes_one_product(x) and all(
        it.a is None or (isinstance(it.weight, QuantizedArray) and it.a.shape[0] <= LOW_RANK) for it in projections
    )


def _merged(layer: Projection, dtype: Any) -> Array:
    if layer.a is None:
        return _dense(layer.weight, dtype)
    return dequantize(
        layer.weight, dtype=dtype, a=layer.a, b=layer.b, scale=1.0 if layer.scale is None else layer.scale
    )


def _dense(weight: Array | QuantizedArray, dtype: Any) -> Array:
    is_ready = not isinstance(weight, QuantizedArray) and weight.dtype == dtype
    return weight if is_ready else dequantize(weight, dtype=dtype)


def _ranks(projections: Sequence[Projection]) -> list[int]:
    return [0 if it.a is None else it.a.shape[0] for it in projections]


def _columns(x: Array, widths: list[int]) -> list[Array]:
    return [x[:, start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]
