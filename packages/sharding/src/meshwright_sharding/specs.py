"""A spec names, for each dimension of an array, the mesh axes that split it, outermost first."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from meshwright import UsageError

Axes = tuple[str, ...]
Spec = tuple[Axes, ...]
Sizes = Mapping[str, int]


def as_axes(value: Any) -> Axes:
    """From None, a name, names with commas between them, or a list of names."""
    names = value.split(",") if isinstance(value, str) else () if value is None else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{value!r} should be an axis's name, a list of names, or nothing")
    return tuple(str(name).strip() for name in names if name.strip())


def as_spec(value: Any) -> Spec:
    """From a list with an entry for each dimension, or a `PartitionSpec`."""
    if isinstance(value, str | Mapping) or not (value is None or isinstance(value, Iterable)):
        raise UsageError(
            f'the spec {value!r} should be a list with an entry for each dimension, such as ["fsdp", "tp"]'
        )
    return tuple(map(as_axes, value or ()))


def ways(axes: Iterable[str], sizes: Sizes) -> int:
    return math.prod(sizes.get(axis, 1) for axis in axes)


def axes_in(spec: Spec) -> Axes:
    return tuple(axis for axes in spec for axis in axes)


def share_shape(shape: Sequence[int], spec: Spec, sizes: Sizes) -> tuple[int, ...]:
    """The largest part that a device holds."""
    return tuple(-(-size // ways(axes, sizes)) for size, axes in zip(shape, spec, strict=True))


def dividing(axes: Axes, size: int, sizes: Sizes) -> Axes:
    """As many of the axes as divide `size` together."""
    kept: Axes = ()
    for axis in axes:
        kept += (axis,) * (size % ways((*kept, axis), sizes) == 0)
    return kept


def evened(shape: Sequence[int], spec: Spec, sizes: Sizes, first: int = 0) -> Spec:
    """The spec with even parts only. An axis that does not divide its dimension goes to the largest
    one from `first` on that it does divide, or else is left out.
    """
    result = [dividing(axes, size, sizes) for axes, size in zip(spec, shape, strict=True)]
    for axis in [axis for axis in axes_in(spec) if axis not in axes_in(tuple(result))]:
        for i in sorted(range(first, len(shape)), key=lambda i: -shape[i]):
            if shape[i] % ways((*result[i], axis), sizes) == 0:
                result[i] += (axis,)
                break
    return tuple(result)


def describe(spec: Spec) -> str:
    return f"({', '.join('+'.join(axes) or '-' for axes in spec)})" if any(spec) else "replicated"


def automatic_spec(shape: Sequence[int], mesh: Any, *, min_size: int = 0) -> Spec:
    """The largest dimensions get the largest axes that divide them. `mesh` is a `Mesh`, or sizes by name.

    >>> automatic_spec((6, 64, 32), {"dp": 1, "fsdp": 4, "tp": 2})
    ((), ('fsdp',), ('tp',))
    """
    sizes = getattr(mesh, "sizes", mesh)
    free = [axis for axis in sorted(sizes, key=lambda axis: -sizes[axis]) if sizes[axis] > 1]
    spec: list[Axes] = [()] * len(shape)
    for dimension in sorted(range(len(shape)), key=lambda i: -shape[i]) if math.prod(shape) >= max(1, min_size) else ():
        if axis := next((axis for axis in free if shape[dimension] % sizes[axis] == 0), None):
            spec[dimension] = (axis,)
            free.remove(axis)
    return tuple(spec)
