"""The backward pass of the low-rank adapters that share an input."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from meshwright.arrays import Array, dtype_name, namespace
from meshwright.ops._dequantize import dequantize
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
    d_lows = [
        xp.astype(xp.product(dy, xp.astype(scaled(b, scale), dtype, copy=False)), dtype, copy=False)
        for dy, b, scale in zip(slopes, ups, scales, strict=True)
    ]
    d_low, ends = xp.concat(d_lows, axis=1), accumulate((a.shape[0] for a in downs), initial=0)
    d_downs, total = xp.product(d_low, x, "tn"), xp.added(dx, d_low, dequantize(*downs, dtype=dtype))
    found = [xp.astype(total, x.dtype, copy=False)]
    for dy, a, b, scale, (start, end) in zip(slopes, downs, ups, scales, pairwise(ends), strict=True):
        d_b = xp.astype(xp.product(low[:, start:end], dy, "tn").T, b.dtype, copy=False)
        found += [xp.astype(d_downs[start:end], a.dtype), scaled(d_b, scale)]
    return tuple(found)


def scaled(x: Array, scale: float | None) -> Array:
    return x if scale in (None, 1) else x * scale
