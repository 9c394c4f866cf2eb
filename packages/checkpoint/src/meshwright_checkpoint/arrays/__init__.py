"""What a checkpoint needs of an array, whichever of NumPy, torch and JAX it belongs to."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol, cast

import numpy as np

from meshwright.arrays import Array, framework_of
from meshwright.state_map import Index

_CACHE_LINE = 64
_HUGE_PAGE = 2**21
_TILE = 128


@dataclass(frozen=True)
class Shard:
    """A box of an array that this process holds.

    `replica` says which of how many holders this is. None means all processes, and (-1, 1) one that must not write.
    """

    index: Index
    data: Array
    replica: tuple[int, int] | None = None


class Arrays(Protocol):
    """The modules beside this one provide it."""

    def describe(self, x: Array) -> tuple[tuple[int, ...], str]:
        """The whole array's shape and dtype."""

    def kind(self, x: Array) -> str:
        """What `create` needs to make its like."""

    def shards(self, x: Array) -> list[Shard]: ...
    def boxes(self, x: Array) -> list[Index]:
        """What this process must read to fill it."""

    def fetcher(self, data: Array, *, aside: bool = False) -> Callable[[], Array]:
        """A function, for any thread, that gives a shard's data in NumPy: a view, if it is on the host.

        With `aside` it does not wait for the device's queue, which may be stuck in a collective.
        """

    def on_host(self, data: Array) -> bool: ...
    def memory(self, x: Array) -> Array | None:
        """This process's box of `x` in NumPy, if it can be written through that."""

    def fill(self, x: Array, values: list[Array]) -> Array:
        """`x` with these values in its boxes: itself, or a new one if it cannot change."""

    def create(self, value: Array, kind: str) -> Array: ...
    def detached(self, x: Array) -> Array:
        """An array that later changes to `x` do not reach."""

    def version(self, x: Array) -> Any:
        """Changes when `x` no longer has its values."""


def arrays_named(framework: str) -> Arrays:
    name = f"{__name__}.{framework}"
    return cast(Arrays, sys.modules.get(name) or import_module(name))


def arrays_of(x: Array) -> Arrays:
    return arrays_named(framework_of(x))


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Aligned so that the frameworks can adopt it. A large one lies on whole huge pages, which are quicker to touch."""
    size = math.prod(shape) * dtype.itemsize
    alignment = _HUGE_PAGE if size >= 4 * _HUGE_PAGE else _CACHE_LINE
    room = np.empty(size + -size % alignment + alignment, np.uint8)
    start = -room.ctypes.data % alignment
    return room[start : start + size].view(dtype).reshape(shape)


def as_bytes(x: Array) -> Array:
    """A flat view, or else a copy, of a NumPy array's bytes in row-major order."""
    if not x.flags.c_contiguous:
        x, source = empty(x.shape, x.dtype), x
        copy(x, source)
    return x.reshape(-1).view(np.uint8)


def copy(target: Array, source: Array) -> None:
    """Between NumPy arrays. A transposition goes in tiles that fit the cache, which is several times faster."""
    if source.ndim != 2 or (source.strides[0] < source.strides[1]) == (target.strides[0] < target.strides[1]):
        target[...] = source
        return
    for row in range(0, source.shape[0], _TILE):
        for column in range(0, source.shape[1], _TILE):
            tile = slice(row, row + _TILE), slice(column, column + _TILE)
            target[tile] = source[tile]
