"""State maps: how a checkpoint's tensors are renamed, transposed, split or stacked to become a live model's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from typing import TypeVar

import numpy as np

from meshwright.arrays import Array
from meshwright.errors import UsageError

__all__ = ["Index", "Overlap", "Piece", "StateMap", "extent", "full_index", "relative_index"]

_T = TypeVar("_T")

#: A box inside an array: one slice for each axis, with explicit bounds.
Index = tuple[slice, ...]


def full_index(shape: Iterable[int]) -> Index:
    """The `Index` that covers all of an array.

    Args:
        shape: The array's shape.
    """
    return tuple(slice(0, size) for size in shape)


def extent(index: Index) -> tuple[int, ...]:
    """The shape of a box.

    Args:
        index: The box.

    >>> extent((slice(2, 5), slice(0, 4)))
    (3, 4)
    """
    return tuple(part.stop - part.start for part in index)


def relative_index(inner: Index, outer: Index) -> Index:
    """The `Index` of a box relative to the corner of another that holds it.

    Args:
        inner: The box.
        outer: The one that holds it. Both are in the same array's coordinates.
    """
    return _shifted(inner, [-part.start for part in outer])


@dataclass(frozen=True)
class Piece:
    """One part of a `StateMap`: `live[(*at, *region)]` equals `name[part]`, or its transpose.

    The slices have explicit bounds, but for those that take a whole axis.

    Attributes:
        name: The name of a checkpoint's tensor.
        live: The path of a model's array.
        at: A position in a stack, such as a layer's or an expert's index.
        region: The slices of the model's array, after `at`. By default, all of it.
        part: The slices of the checkpoint's tensor. By default, all of it.
        transposed: Whether the two have their last two axes the other way round.
    """

    name: str
    live: str
    at: tuple[int, ...] = ()
    region: tuple[slice, ...] = ()
    part: tuple[slice, ...] = ()
    transposed: bool = False


@dataclass(frozen=True)
class Overlap:
    """The part of a piece that lies in a box of a model's array.

    Attributes:
        piece: The piece.
        index: Where that part lies in the checkpoint's tensor.
        place: Where it lies in the box.
    """

    piece: Piece
    index: Index
    place: Index

    def of(self, box: Array) -> Array:
        """A view of the overlap in a box's values, laid out as in the checkpoint.

        Args:
            box: The box's values, as a NumPy array.
        """
        stack_axes = (0,) * len(self.piece.at)
        view = box[(*self.place, ...)][(*stack_axes, ...)]
        return _oriented(self.piece, view)


class StateMap:
    """A mapping between a checkpoint's tensors and a live model's, which converts either way, a tensor at a time.

    Args:
        pieces: Its parts. They are also kept by tensor, in `by_name` and `by_live`.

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
        """Assemble a model's array from a checkpoint's tensors, as a NumPy array.

        Args:
            live: The array's path in the model.
            read: Returns a checkpoint's tensor, by name. It is asked only for those that are needed.
            at: A position in the array's stack, to assemble only `live[at]`.
        """
        pieces = [piece for piece in self.by_live[live] if piece.at[: len(at)] == at]

        def value(piece: Piece) -> Array:
            return _oriented(piece, read(piece.name)[(*piece.part, ...)])

        return _assemble([((*piece.at[len(at) :], *piece.region), piece) for piece in pieces], value)

    def misfit(self, live: str, shape: tuple[int, ...], shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """Check shapes: the name of a checkpoint's tensor that keeps the pieces from filling an array exactly, or None.

        Args:
            live: The array's path in the model.
            shape: The array's shape.
            shapes: The shapes of the checkpoint's tensors, by name.
        """
        filled = 0
        for piece in self.by_live[live]:
            given = extent(_bounded(piece.part, shapes[piece.name]))
            in_stack = all(i < size for i, size in zip(piece.at, shape, strict=False))
            if not in_stack or given != _part_shape(piece, shape):
                return piece.name
            filled += math.prod(given)
        return piece.name if filled < math.prod(shape) else None

    def overlaps(self, live: str, index: Index) -> Iterator[Overlap]:
        """Iterate over what a box of a model's array, such as a shard, holds of each of the checkpoint's tensors.

        Args:
            live: The array's path in the model.
            index: The box: one slice for each axis, with explicit bounds.
        """
        for piece in self.by_live[live]:
            in_stack = [slice(i, i + 1) for i in piece.at]
            place = _bounded((*in_stack, *piece.region), [part.stop for part in index])
            common = tuple(slice(max(a.start, b.start), a.stop) for a, b in zip(place, index, strict=True))
            if min(extent(common), default=1) > 0:
                in_piece = relative_index(common, place)[len(piece.at) :]
                if piece.transposed:
                    in_piece = _swap_last_two(in_piece)
                yield Overlap(piece, _shifted(in_piece, _part_offsets(piece)), relative_index(common, index))

    def shapes(self, live: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The shapes of the checkpoint's tensors, by name, as far as a model's array reaches into them.

        Args:
            live: The array's path in the model.
            shape: The array's shape.
        """
        by_name = {}
        for piece in self.by_live[live]:
            box = _shifted(full_index(_part_shape(piece, shape)), _part_offsets(piece))
            by_name[piece.name] = tuple(part.stop for part in box)
        return by_name

    def read_live(self, live: str, index: Index, read: Callable[[str, Index], Array]) -> Array:
        """Read a box of a model's array from a checkpoint, as a NumPy array, without reading more.

        Args:
            live: The array's path in the model.
            index: The box: one slice for each axis, with explicit bounds.
            read: `read(name, index)` returns a box of a checkpoint's tensor.
        """
        result = np.empty(extent(index), np.uint8)
        for overlap in self.overlaps(live, index):
            value = read(overlap.piece.name, overlap.index)
            if extent(overlap.place) == result.shape:
                return _oriented(overlap.piece, value).reshape(result.shape)
            if value.dtype.itemsize > result.dtype.itemsize:
                result = result.astype(value.dtype)
            overlap.of(result)[...] = value
        return result

    def to_checkpoint(self, name: str, read: Callable[[str, tuple[int, ...]], Array]) -> Array:
        """Assemble a checkpoint's tensor from a model's arrays, as a NumPy array.

        Args:
            name: The tensor's name in the checkpoint.
            read: `read(live, at)` returns the values of `live[at]`.
        """

        def value(piece: Piece) -> Array:
            return _oriented(piece, read(piece.live, piece.at)[(*piece.region, ...)])

        return _assemble([(piece.part, piece) for piece in self.by_name[name]], value)


def _oriented(piece: Piece, value: Array) -> Array:
    """A piece's values in the model's layout, given them in the checkpoint's, or the other way round."""
    return value.swapaxes(-1, -2) if piece.transposed and value.ndim > 1 else value


def _swap_last_two(items: tuple[_T, ...]) -> tuple[_T, ...]:
    return (*items[:-2], *reversed(items[-2:]))


def _part_shape(piece: Piece, live_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that a piece must have in the checkpoint, to fill its region of an array of this shape."""
    shape = extent(_bounded(piece.region, live_shape[len(piece.at) :]))
    return _swap_last_two(shape) if piece.transposed else shape


def _part_offsets(piece: Piece) -> list[int]:
    return [part.start or 0 for part in piece.part]


def _bounded(parts: Index, shape: Iterable[int]) -> Index:
    """Slices of the leading axes, as a box with explicit bounds in an array of this shape."""
    padded = chain(parts, repeat(slice(None)))
    return tuple(slice(*part.indices(size)[:2]) for part, size in zip(padded, shape, strict=False))


def _shifted(index: Index, offsets: Iterable[int]) -> Index:
    """A box, moved along its leading axes."""
    padded = chain(offsets, repeat(0))
    return tuple(slice(part.start + offset, part.stop + offset) for part, offset in zip(index, padded, strict=False))


def _assemble(places: list[tuple[tuple[int | slice, ...], Piece]], value: Callable[[Piece], Array]) -> Array:
    """Put each piece's value at its index in a new array, which is as large as they need and of their widest dtype."""
    index, piece = places[0]
    first = value(piece)
    if not index:
        return first
    shape = [1] * sum(isinstance(item, int) for item in index) + list(first.shape)
    for other, _ in places:
        for axis, item in enumerate(other):
            stop = item + 1 if isinstance(item, int) else item.stop
            shape[axis] = max(shape[axis], stop or 0)
    result = np.empty(shape, first.dtype)
    for number, (index, piece) in enumerate(places):
        tensor = value(piece) if number else first
        if tensor.shape != result[index].shape:  # NumPy would broadcast some.
            raise UsageError(f"{piece.name} has shape {tensor.shape}, which does not fit beside {places[0][1].name}.")
        if tensor.dtype.itemsize > result.dtype.itemsize:
            result = result.astype(tensor.dtype)
        result[index] = tensor
    return result
