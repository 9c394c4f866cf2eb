"""The loads, stores and arithmetic that kernels are made of.

An offset that can pass 2^31 has 64 bits, and one within a tile has 32.
"""

from typing import TypeAlias

import triton
import triton.language as tl

#: In a kernel: a pointer, a number, a block of either, or a tuple of those.
Value: TypeAlias = tl.tensor

LOG2E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def wide(index: Value) -> Value:
    return tl.cast(index, tl.int64)


@triton.jit
def dot(a: Value, b: Value, total: Value) -> Value:
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def tanh(x: Value) -> Value:
    return 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1)


@triton.jit
def _rows_at(base: Value, stride: Value, first: Value, count: Value, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Value:
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, padded(WIDTH))[None, :]
    inside = rows < count - first
    if padded(WIDTH) != WIDTH:
        inside = inside & (columns < WIDTH)
    return base + wide(first) * stride + (rows * stride + columns), inside


@triton.jit
def load_rows(
    base: Value, stride: Value, first: Value, count: Value, ROWS: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr
) -> Value:
    """Padded with zeros. Only at an `EDGE` may rows lie beyond `count`."""
    pointers, inside = _rows_at(base, stride, first, count, ROWS, WIDTH)
    return tl.load(pointers, inside, 0.0) if EDGE or padded(WIDTH) != WIDTH else tl.load(pointers)


@triton.jit
def store_rows(base: Value, stride: Value, first: Value, count: Value, values: Value, WIDTH: tl.constexpr) -> None:
    pointers, inside = _rows_at(base, stride, first, count, values.shape[0], WIDTH)
    tl.store(pointers, values.to(base.dtype.element_ty), inside)


@triton.jit
def load_part(base: Value, rows: Value, first: Value, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """Some columns of these rows of a contiguous matrix, padded with zeros."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    pointers = base + wide(rows)[:, None] * WIDTH + columns
    return tl.load(pointers) if WIDTH % COLUMNS == 0 else tl.load(pointers, columns < WIDTH, 0.0)


@triton.jit
def place_of(program: Value, row_tiles: Value, column_tiles: Value, most_rows: Value = 8) -> Value:
    """A program's tile. Those that run together share a band of rows of tiles, which then stays in the cache."""
    first = program // (most_rows * column_tiles) * most_rows
    band = tl.minimum(row_tiles - first, most_rows)
    within = program % (most_rows * column_tiles)
    return first + within % band, within // band
