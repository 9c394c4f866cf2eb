"""Relates the tensors of a checkpoint to a live model's: renamed, transposed, split or stacked."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from meshwright.arrays import Array
from meshwright.errors import UsageError

__all__ = ["Index", "Overlap", "Piece", "StateMap", "extent", "whole", "within"]

#: A box inside an array: one slice for each axis, with explicit bounds.
Index = tuple[slice, ...]


def whole(shape: Iterable[int]) -> Index:
    return tuple(slice(0, size) for size in shape)


def extent(index: Index) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in index)


def within(inner: Index, outer: Index) -> Index:
    """A box, counted from the corner of one that holds it."""
    return _shifted(inner, [-part.start for part in outer])


@dataclass(frozen=True)
class Piece:
    """`live[(*at, *region)]` equals `name[part]`, with its axes reversed if `transposed`.

    `name` is a checkpoint's tensor and `live` is a model's. `at` is a position in a stack. The
    slices of `region` and `part` have explicit bounds, but for those that take a whole axis.
    """

    name: str
    live: str
    at: tuple[int, ...] = ()
    region: tuple[slice, ...] = ()
    part: tuple[slice, ...] = ()
    transposed: bool = False


@dataclass(frozen=True)
class Overlap:
    """The part of a piece that lies in a live box: `index` in the checkpoint's tensor, and `place` in that box."""

    piece: Piece
    index: Index
    place: Index

    def of(self, box: Array) -> Array:
        """A view of it in the box's NumPy array, laid out as in the checkpoint."""
        view = box[(*self.place, ...)][(*[0] * len(self.piece.at), ...)]
        return view.T if self.piece.transposed else view


class StateMap:
    """A set of pieces, which can be read in either direction, a tensor at a time.

    >>> layers = StateMap(Piece(f"h.{i}.weight", "h.weight", at=(i,)) for i in range(3))
    >>> layers.to_live("h.weight", lambda name: np.ones((4, 5))).shape
    (3, 4, 5)
    """

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.pieces = tuple(pieces)
        by_name = defaultdict(list)
        by_live = defaultdict(list)
        for piece in self.pieces:
            by_name[piece.name].append(piece)
            by_live[piece.live].append(piece)
        self.by_name: dict[str, list[Piece]] = dict(by_name)
        self.by_live: dict[str, list[Piece]] = dict(by_live)

    def to_live(self, live: str, read: Callable[[str], Array], at: tuple[int, ...] = ()) -> Array:
        """`live[at]` as a NumPy array. `read(name)` is asked only for the tensors that it needs."""
        pieces = [piece for piece in self.by_live[live] if piece.at[: len(at)] == at]

        def value(piece: Piece) -> Array:
            tensor = read(piece.name)[(*piece.part, ...)]
            return tensor.T if piece.transposed else tensor

        return _assemble([((*piece.at[len(at) :], *piece.region), piece) for piece in pieces], value)

    def misfit(self, live: str, shape: tuple[int, ...], shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """The name of a tensor that, with these shapes, keeps the pieces from filling `live` exactly."""
        filled = 0
        for piece in self.by_live[live]:
            given = extent(_bounded(piece.part, shapes[piece.name]))
            inside = all(i < size for i, size in zip(piece.at, shape, strict=False))
            if not inside or given[:: -1 if piece.transposed else 1] != extent(
                _bounded(piece.region, shape[len(piece.at) :])
            ):
                return piece.name
            filled += math.prod(given)
        return piece.name if filled < math.prod(shape) else None

    def overlaps(self, live: str, index: Index) -> Iterator["Overlap"]:
        """What a box of `live` holds of each of the checkpoint's tensors."""
        for piece in self.by_live[live]:
            place = _bounded((*(slice(i, i + 1) for i in piece.at), *piece.region), [part.stop for part in index])
            common = tuple(slice(max(a.start, b.start), a.stop) for a, b in zip(place, index, strict=True))
            if min(extent(common), default=1) > 0:
                inner = within(common, place)[len(piece.at) :][:: -1 if piece.transposed else 1]
                yield Overlap(piece, _shifted(inner, [part.start or 0 for part in piece.part]), within(common, index))

    def shapes(self, live: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shapes of the checkpoint's tensors, as far as `live` reaches into them."""
        found = {}
        for piece in self.by_live[live]:
            sizes = extent(_bounded(piece.region, shape[len(piece.at) :]))[:: -1 if piece.transposed else 1]
            found[piece.name] = tuple(part.stop for part in _shifted(whole(sizes), [p.start or 0 for p in piece.part]))
        return found

    def read_live(self, live: str, index: Index, read: Callable[[str, Index], Array]) -> Array:
        """`live[index]` as a NumPy array, where `read(name, index)` gives only that much of a tensor."""
        result = np.empty(extent(index), np.uint8)
        for overlap in self.overlaps(live, index):
            value = read(overlap.piece.name, overlap.index)
            if extent(overlap.place) == result.shape:
                return (value.T if overlap.piece.transposed else value).reshape(result.shape)
            if value.dtype.itemsize > result.dtype.itemsize:
                result = result.astype(value.dtype)
            overlap.of(result)[...] = value
        return result

    def to_checkpoint(self, name: str, read: Callable[[str, tuple[int, ...]], Array]) -> Array:
        """A checkpoint's tensor as a NumPy array, where `read(live, at)` gives `live[at]`."""

        def value(piece: Piece) -> Array:
            tensor = read(piece.live, piece.at)[(*piece.region, ...)]
            return tensor.T if piece.transposed else tensor

        return _assemble([(piece.part, piece) for piece in self.by_name[name]], value)


def _bounded(parts: Index, shape: Iterable[int]) -> Index:
    padded = iter(parts)
    return tuple(slice(*next(padded, slice(None)).indices(size)[:2]) for size in shape)


def _shifted(index: Index, offsets: Iterable[int]) -> Index:
    padded = iter(offsets)
    return tuple(slice(part.start + (by := next(padded, 0)), part.stop + by) for part in index)


def _assemble(places: list[tuple[tuple[int | slice, ...], Piece]], value: Callable[[Piece], Array]) -> Array:
    index, piece = places[0]
    first = value(piece)
    if not index:
        return first
    shape = [1] * sum(isinstance(item, int) for item in index) + list(first.shape)
    for other, _ in places:
        for axis, item in enumerate(other):
            shape[axis] = max(shape[axis], item + 1 if isinstance(item, int) else item.stop or 0)
    result = np.empty(shape, first.dtype)
    for number, (index, piece) in enumerate(places):
        tensor = value(piece) if number else first
        if tensor.shape != result[index].shape:  # NumPy would broadcast some.
            raise UsageError(f"{piece.name} has shape {tensor.shape}, which does not fit beside {places[0][1].name}.")
        if tensor.dtype.itemsize > result.dtype.itemsize:
            result = result.astype(tensor.dtype)
        result[index] = tensor
    return result
