"""The loads, stores and arithmetic that kernels are made of.

An offset that can pass 2^31 has 64 bits, and one within a tile has 32.
"""

from typing import TypeAlias

import triton
import triton.language as tl

#: In a kernel: a pointer, a number, a block of either, or a tuple of those.
Value: TypeAlias = tl.tensor

#: exp(x) is exp2(x * LOG2E).
LOG2E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def padded(size: int) -> int:
    """The size of the block that holds `size` elements: a power of two, and at least 16."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def wide(index: Value) -> Value:
    """Cast an index to int64."""
    return tl.cast(index, tl.int64)


@triton.jit
def dot(a: Value, b: Value, total: Value) -> Value:
    """`total + a @ b`, with f32 inputs in full precision. `total` may be None."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def tanh(x: Value) -> Value:
    return 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1)


@triton.jit
def _rows_at(base: Value, stride: Value, first: Value, count: Value, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Value:
    """The pointers to `ROWS` rows from `first` on, and the mask of those inside the matrix."""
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
    """Load `ROWS` of `count` rows from `first` on, padded with zeros. Only at an `EDGE` may some lie beyond `count`."""
    pointers, inside = _rows_at(base, stride, first, count, ROWS, WIDTH)
    return tl.load(pointers, inside, 0.0) if EDGE or padded(WIDTH) != WIDTH else tl.load(pointers)


@triton.jit
def store_rows(base: Value, stride: Value, first: Value, count: Value, values: Value, WIDTH: tl.constexpr) -> None:
    pointers, inside = _rows_at(base, stride, first, count, values.shape[0], WIDTH)
    tl.store(pointers, values.to(base.dtype.element_ty), inside)


@triton.jit
def load_part(base: Value, rows: Value, first: Value, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """Load `COLUMNS` columns from `first` on, of these rows of a contiguous matrix, padded with zeros."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    pointers = base + wide(rows)[:, None] * WIDTH + columns
    return tl.load(pointers) if WIDTH % COLUMNS == 0 else tl.load(pointers, columns < WIDTH, 0.0)


@triton.jit
def place_of(program: Value, row_tiles: Value, column_tiles: Value, max_band_rows: Value = 8) -> Value:
    """A program's (row, column) of tiles, in grouped order.

    Programs that run together share a band of rows of tiles, which then stays in the cache.
    """
    first_row = program // (max_band_rows * column_tiles) * max_band_rows
    band_rows = tl.minimum(row_tiles - first_row, max_band_rows)
    index_in_band = program % (max_band_rows * column_tiles)
    return first_row + index_in_band % band_rows, index_in_band // band_rows
