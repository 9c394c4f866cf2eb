"""Partition specs. For each dimension of an array, a spec names the mesh axes that split it, outermost first."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from meshwright import UsageError

Axes = tuple[str, ...]
Spec = tuple[Axes, ...]
Sizes = Mapping[str, int]

_T = TypeVar("_T")


def as_axes(value: Any) -> Axes:
    """Read None, a name, names with commas between them, or a list of names."""
    if value is None:
        return ()
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{value!r} should be an axis's name, a list of names, or nothing")
    return tuple(str(name).strip() for name in names if name.strip())


def as_spec(value: Any) -> Spec:
    """Read a list with an entry for each dimension, or a `PartitionSpec`."""
    if isinstance(value, str | Mapping) or not (value is None or isinstance(value, Iterable)):
        raise UsageError(
            f'the spec {value!r} should be a list with an entry for each dimension, such as ["fsdp", "tp"]'
        )
    return tuple(map(as_axes, value or ()))


def shard_count(axes: Iterable[str], sizes: Sizes) -> int:
    """Into how many shards these mesh axes split a dimension."""
    return math.prod(sizes.get(axis, 1) for axis in axes)


def shard_shape(shape: Sequence[int], spec: Spec, sizes: Sizes) -> tuple[int, ...]:
    """The shape of the largest shard that a device holds."""
    return tuple(ceil_div(size, shard_count(axes, sizes)) for size, axes in zip(shape, spec, strict=True))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def axes_in(spec: Spec) -> Axes:
    return tuple(axis for axes in spec for axis in axes)


def dimension_of(axis: str, spec: Spec) -> int | None:
    """The first dimension that the axis splits, if there is one."""
    return next((dimension for dimension, axes in enumerate(spec) if axis in axes), None)


def with_axis(spec: Spec, dimension: int, axis: str) -> Spec:
    """The spec with one more axis, as the innermost of that dimension."""
    return tuple((*axes, axis) if index == dimension else axes for index, axes in enumerate(spec))


def without_axis(spec: Spec, axis: str) -> Spec:
    return tuple(tuple(name for name in axes if name != axis) for axes in spec)


def only_axes(spec: Spec, allowed: Sequence[str]) -> Spec:
    return tuple(tuple(axis for axis in axes if axis in allowed) for axes in spec)


def with_ndim(spec: Spec, ndim: int) -> Spec:
    """The spec with exactly that many entries. Those that are added are unsharded."""
    return (*spec, *[()] * ndim)[:ndim]


def transposed_if(condition: bool, entries: tuple[_T, ...]) -> tuple[_T, ...]:
    """A shape or a spec, reversed if the condition holds."""
    return entries[::-1] if condition else entries


def dividing_axes(axes: Axes, size: int, sizes: Sizes) -> Axes:
    """As many of the axes as divide `size` together."""
    dividing: Axes = ()
    for axis in axes:
        if size % shard_count((*dividing, axis), sizes) == 0:
            dividing += (axis,)
    return dividing


def even_spec(shape: Sequence[int], spec: Spec, sizes: Sizes, first: int = 0) -> Spec:
    """The spec, changed so that all shards have one size.

    An axis that does not divide its dimension moves to the largest one from `first` on that it does divide, or
    else is left out.
    """
    result = tuple(dividing_axes(axes, size, sizes) for axes, size in zip(spec, shape, strict=True))
    displaced = [axis for axis in axes_in(spec) if axis not in axes_in(result)]
    for axis in displaced:
        for dimension in _largest_first(shape, first):
            if shape[dimension] % shard_count((*result[dimension], axis), sizes) == 0:
                result = with_axis(result, dimension, axis)
                break
    return result


def describe(spec: Spec) -> str:
    """The spec as reports show it, such as "(tp+fsdp, -)"."""
    if not any(spec):
        return "replicated"
    entries = ["+".join(axes) or "-" for axes in spec]
    return f"({', '.join(entries)})"


def automatic_spec(shape: Sequence[int], mesh: Any, *, min_size: int = 0) -> Spec:
    """Choose a partition spec from a shape alone: the largest dimensions get the largest axes that divide them.

    Args:
        shape: The array's shape.
        mesh: A `Mesh`, or the sizes of the axes by name.
        min_size: An array with fewer elements is replicated.

    Returns:
        The mesh axes of each dimension. No dimension gets more than one.

    >>> automatic_spec((6, 64, 32), {"dp": 1, "fsdp": 4, "tp": 2})
    ((), ('fsdp',), ('tp',))
    """
    sizes = getattr(mesh, "sizes", mesh)
    free = [axis for axis in sorted(sizes, key=lambda axis: -sizes[axis]) if sizes[axis] > 1]
    spec: list[Axes] = [()] * len(shape)
    if math.prod(shape) < max(1, min_size):
        return tuple(spec)
    for dimension in _largest_first(shape):
        if axis := next((axis for axis in free if shape[dimension] % sizes[axis] == 0), None):
            spec[dimension] = (axis,)
            free.remove(axis)
    return tuple(spec)


def _largest_first(shape: Sequence[int], first: int = 0) -> list[int]:
    return sorted(range(first, len(shape)), key=lambda dimension: -shape[dimension])
