"""The backward pass of the low-rank adapters that share an input."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from meshwright.arrays import Array, dtype_name, namespace
from meshwright.ops.dispatch import Op

_AXES = {"low": ("tokens", "rank"), "x": ("tokens", "in"), "dx": ("tokens", "in"), "dy": ("tokens", "out")}
OP = Op("adapter_gradients", _AXES | {"a": ("rank", "in"), "b": ("out", "rank")}, crosses_shards=True)


def adapter_gradients(
    low: Array,
    x: Array,
    dx: Array | None,
    dy: Array,
    a: Array,
    b: Array,
    *more: Array,
    scales: Sequence[float],
    implementation: str | None = None,
) -> tuple[Array, ...]:
    """`dx` plus the adapters' share of it, and then the gradients of each one's `a` and `b`. It may overwrite `dx`.

    An adapter adds scale * (x @ a.T) @ b.T to an output whose gradient is `dy`, and `more` has those three for each
    other adapter. `low` has every x @ a.T, side by side, and the products are taken in its dtype. Each result has the
    dtype of what it is the gradient of. All are matrices, and whole on this device.
    """
    layers, (rows, width) = (dy, a, b, *more), x.shape
    wanted = [(rows, sum(it.shape[0] for it in layers[1::3])), x.shape]
    for out, rank in (it.shape for it in layers[2::3]):
        wanted += [(rows, out), (rank, width), (out, rank)]
    if (shapes := [it.shape for it in (low, x if dx is None else dx, *layers)]) != wanted:
        raise OP.refuse(f"beside x of {(rows, width)}, the others must have the shapes {wanted}, not {shapes}.")
    if len(layers) != 3 * len(scales):
        raise OP.refuse(f"each adapter needs a scale, and there are {len(scales)} for {len(layers) // 3}.")
    features = {dtype_name(it): True for it in (*layers[1::3], *layers[2::3])} | {"many": len(scales) > 8}
    found: tuple[Array, ...] = OP.run(implementation, features, low, x, dx, *layers, scales=scales)
    return found


def reference(low: Array, x: Array, dx: Array | None, *layers: Array, scales: Sequence[float]) -> tuple[Array, ...]:
    xp, dtype = namespace(low), low.dtype
    (low, x, *given), dx = map(xp.stop_gradient, (low, x, *layers)), dx if dx is None else xp.stop_gradient(dx)
    slopes, downs, ups = given[::3], given[1::3], given[2::3]
    d_lows = [xp.product_in(dtype, dy, b) for dy, b in zip(slopes, narrowed(ups, scales, dtype), strict=True)]
    d_low = xp.concat(d_lows, axis=1) if len(d_lows) > 1 else d_lows[0]
    d_downs = xp.product_in(downs[0].dtype, d_low, x, "tn")
    total = xp.added(dx, d_low, stacked(downs, dtype))
    found = [xp.astype(total, x.dtype, copy=False)]
    ends = accumulate((a.shape[0] for a in downs), initial=0)
    for dy, a, b, scale, (start, end) in zip(slopes, downs, ups, scales, pairwise(ends), strict=True):
        if xp.device_kind(dy) == "cpu":  # There the narrow operand is the faster one to transpose.
            d_b = xp.product_in(b.dtype, low[:, start:end], dy, "tn").T
        else:
            d_b = xp.product_in(b.dtype, dy, low[:, start:end], "tn")
        found += [xp.astype(d_downs[start:end], a.dtype, copy=False), scaled(d_b, scale)]
    return tuple(found)


def stacked(matrices: Sequence[Array], dtype: Any, scale: float | None = None) -> Array:
    """Small matrices under one another. However many they are, that takes three launches at most."""
    xp = namespace(matrices[0])
    whole = xp.concat(list(matrices)) if len(matrices) > 1 else matrices[0]
    return xp.astype(scaled(xp.stop_gradient(whole), scale), dtype, copy=False)


def narrowed(ups: Sequence[Array], scales: Sequence[float | None], dtype: Any) -> list[Array]:
    """Each adapter's B times its scale, in the dtype of products."""
    if len({(b.shape[1], scale) for b, scale in zip(ups, scales, strict=True)}) > 1:
        return [stacked([b], dtype, scale) for b, scale in zip(ups, scales, strict=True)]
    whole = stacked(ups, dtype, scales[0])
    return [whole[start:end] for start, end in pairwise(accumulate((b.shape[0] for b in ups), initial=0))]


def scaled(x: Array, scale: float | None) -> Array:
    return x if scale in (None, 1) else x * scale
