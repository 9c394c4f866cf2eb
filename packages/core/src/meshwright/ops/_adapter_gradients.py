"""The backward pass of the low-rank adapters that share an input."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from meshwright.arrays import Array, dtype_name, namespace
from meshwright.ops.dispatch import Op

_AXES = {"low": ("tokens", "rank"), "x": ("tokens", "in"), "dx": ("tokens", "in"), "dy": ("tokens", "out")}
OP = Op("adapter_gradients", _AXES | {"a": ("rank", "in"), "b": ("out", "rank")}, crosses_shards=True)
#: Up to this rank, an adapter's arithmetic takes less time than reading what it is applied to.
LOW_RANK = 32


def adapter_gradients(
    low: Array,
    x: Array,
    dx: Array | None,
    dy: Array,
    a: Array,
    b: Array,
    *more: Array,
    scales: Sequence[float],
    for_input: bool = True,
    implementation: str | None = None,
) -> tuple[Array, ...]:
    """`dx` plus the adapters' share of it, and then the gradients of each one's `a` and `b`. It may overwrite `dx`.

    An adapter adds scale * (x @ a.T) @ b.T to an output whose gradient is `dy`, and `more` has those three for each
    other adapter. `low` has every x @ a.T, side by side, and the products are taken in its dtype. Each result has the
    dtype of what it is the gradient of. All are matrices, and whole on this device. Without `for_input`, the first
    result is left out.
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
    features |= {"high_rank": any(a.shape[0] > LOW_RANK for a in layers[1::3]), "no_input": not for_input}
    options = {} if for_input else {"for_input": False}
    found: tuple[Array, ...] = OP.run(implementation, features, low, x, dx, *layers, scales=scales, **options)
    return found


def reference(
    low: Array, x: Array, dx: Array | None, *layers: Array, scales: Sequence[float], for_input: bool = True
) -> tuple[Array, ...]:
    xp = namespace(low)
    low, x, *given = map(xp.stop_gradient, (low, x, *layers))
    ups = narrowed(given[2::3], scales, low.dtype)
    d_lows = [xp.product_in(low.dtype, dy, b) for dy, b in zip(given[::3], ups, strict=True)]
    d_ups = []
    for dy, b, own_low, scale in of_each_adapter(low, given, scales):
        if xp.device_kind(dy) == "cpu":  # There the narrow operand is the faster one to transpose.
            d_ups.append(scaled(xp.product_in(b.dtype, own_low, dy, "tn").T, scale))
        else:
            d_ups.append(scaled(xp.product_in(b.dtype, dy, own_low, "tn"), scale))
    return through_downs(d_lows, d_ups, x, dx, given[1::3], for_input=for_input)


def of_each_adapter(
    low: Array, layers: Sequence[Array], scales: Sequence[float]
) -> Iterator[tuple[Array, Array, Array, float]]:
    """Its output's gradient, its `b`, its columns of `low`, and its scale."""
    for dy, b, own, scale in zip(layers[::3], layers[2::3], _slices(layers[1::3]), scales, strict=True):
        yield dy, b, low[:, own], scale


def through_downs(
    d_lows: Sequence[Array],
    d_ups: Sequence[Array],
    x: Array,
    dx: Array | None,
    downs: Sequence[Array],
    *,
    for_input: bool,
) -> tuple[Array, ...]:
    """The op's results, from the gradients of each adapter's columns of `low`, and of its `b`."""
    xp = namespace(x)
    d_low = xp.concat(list(d_lows), axis=1) if len(d_lows) > 1 else d_lows[0]
    d_downs = xp.product_in(downs[0].dtype, d_low, x, "tn")
    found = []
    if for_input:
        total = xp.added(dx if dx is None else xp.stop_gradient(dx), d_low, stacked(downs, d_low.dtype))
        found.append(xp.astype(total, x.dtype, copy=False))
    for a, own, d_b in zip(downs, _slices(downs), d_ups, strict=True):
        found += [xp.astype(d_downs[own], a.dtype, copy=False), d_b]
    return tuple(found)


def _slices(matrices: Sequence[Array]) -> list[slice]:
    """Where each lies when they are under one another."""
    return [slice(*ends) for ends in pairwise(accumulate((x.shape[0] for x in matrices), initial=0))]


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
    return [whole[own] for own in _slices(ups)]


def scaled(x: Array, scale: float | None) -> Array:
    return x if scale in (None, 1) else x * scale
