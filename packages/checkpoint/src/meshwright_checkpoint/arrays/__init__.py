"""The array operations that a checkpoint needs, with a backend for each of NumPy, PyTorch and JAX."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np

from meshwright.arrays import Array, framework_of
from meshwright.state_map import Index

_CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2**21
_TILE_SIZE = 128


@dataclass(frozen=True)
class Shard:
    """A box of an array that this process holds.

    Attributes:
        index: The box, as slices of the global array.
        data: The box's values.
        replica: This process's position among those that hold the box, and their number. None means that all
            processes hold it, and (-1, 1) that this one must not write it.
    """

    index: Index
    data: Array
    replica: tuple[int, int] | None = None


class Backend(Protocol):
    """How one framework's arrays are saved and restored."""

    def describe(self, x: Array) -> tuple[tuple[int, ...], str]:
        """The global shape, and the name of the dtype."""

    def kind(self, x: Array) -> str:
        """The tag from which `create` makes an array of the same type."""

    def shards(self, x: Array, first_rank: int = 0) -> list[Shard]:
        """The shards that this process holds. `first_rank` is the lowest of those that hold any."""

    def local_boxes(self, x: Array) -> list[Index]:
        """The boxes that this process must read to fill `x`."""

    def fetcher(self, data: Array, *, bypass_queue: bool = False) -> Callable[[], Array]:
        """A function, for any thread, that gives a shard's data in NumPy: a view, if it is on the host.

        With `bypass_queue` it does not wait for the device's queue, which may be stuck in a collective.
        """

    def on_host(self, data: Array) -> bool:
        """Whether a shard's data is in the host's memory."""

    def writable_view(self, x: Array) -> Array | None:
        """This process's box of `x` in NumPy, if writing to that changes `x`."""

    def fill(self, x: Array, values: list[Array]) -> Array:
        """`x` with these values in its local boxes: itself, or a new array if it is immutable."""

    def create(self, value: Array, kind: str) -> Array:
        """A new array of that kind, from a NumPy one."""

    def detached(self, x: Array) -> Array:
        """An array with the same values, which later changes to `x` do not reach."""

    def version(self, x: Array) -> Any:
        """A value that changes when `x` is modified or donated."""


@cache  # It is called for every array at every step.
def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    if framework == "jax":
        from . import jax

        return jax
    from . import numpy

    return numpy


def backend_of(x: Array) -> Backend:
    return backend(framework_of(x))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """`np.empty`, aligned so that the frameworks can adopt it without a copy.

    A large array lies on whole huge pages, which are quicker to touch.
    """
    size = math.prod(shape) * dtype.itemsize
    alignment = _HUGE_PAGE_BYTES if size >= 4 * _HUGE_PAGE_BYTES else _CACHE_LINE_BYTES
    buffer = np.empty(round_up(size, alignment) + alignment, np.uint8)
    start = -buffer.ctypes.data % alignment
    return buffer[start : start + size].view(dtype).reshape(shape)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def as_bytes(x: Array) -> Array:
    """A flat view, or else a copy, of a NumPy array's bytes in row-major order."""
    if not x.flags.c_contiguous:
        contiguous = aligned_empty(x.shape, x.dtype)
        copy_into(contiguous, x)
        x = contiguous
    return x.reshape(-1).view(np.uint8)


def copy_into(target: Array, source: Array) -> None:
    """Copy between NumPy arrays. A transposition goes in tiles that fit the cache, which is several times faster."""
    if source.ndim != 2 or _is_column_major(source) == _is_column_major(target):
        target[...] = source
        return
    for row in range(0, source.shape[0], _TILE_SIZE):
        for column in range(0, source.shape[1], _TILE_SIZE):
            tile = slice(row, row + _TILE_SIZE), slice(column, column + _TILE_SIZE)
            target[tile] = source[tile]


def _is_column_major(matrix: Array) -> bool:
    return bool(matrix.strides[0] < matrix.strides[1])
