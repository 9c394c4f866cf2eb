"""The arithmetic of low-rank adapters that the kernels of `adapter_gradients` share with its reference."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from meshwright.arrays import Array, namespace

__all__ = ["LOW_RANK", "narrowed", "of_each_adapter", "scaled", "stacked", "through_downs"]

#: Up to this rank, an adapter's arithmetic takes less time than reading what it is applied to.
LOW_RANK = 32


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
    d_downs = xp.gemm_as(downs[0].dtype, d_low, x, "tn")
    found = []
    if for_input:
        total = xp.gemm_add(dx if dx is None else xp.stop_gradient(dx), d_low, stacked(downs, d_low.dtype))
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
