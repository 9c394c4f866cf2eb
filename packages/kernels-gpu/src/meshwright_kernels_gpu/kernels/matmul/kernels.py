"""The kernels that multiply and dequantize matrices."""

from dataclasses import dataclass

import triton
import triton.language as tl

from meshwright_kernels_gpu.kernels.matrices import load_matrix
from meshwright_kernels_gpu.kernels.primitives import Value, dot, load_rows, padded, place_of, wide


@dataclass(frozen=True)
class Problem:
    """What is compiled into `multiply`.

    Attributes:
        height: The rows of one weight.
        groups: The number of experts, or 0 for a single weight.
        splits: How many programs share each sum.
        backward: Multiply with the weight, and not with its transpose.
        scaled: The operands are FP8, with a scale for each row.
    """

    height: int
    groups: int
    splits: int
    backward: bool
    scaled: bool


@triton.jit
def multiply(
    x: Value, codes: Value, scales: Value, table: Value, sizes: Value,
    y: Value,
    rows: Value, M: tl.constexpr, P: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A transposed tile of y: tensor cores take the left operand from registers, and few rows on the right."""
    IN: tl.constexpr = P.height if P.backward else M.width
    OUT: tl.constexpr = M.width if P.backward else P.height
    SHUFFLED: tl.constexpr = M.codes == "nibbles" and ROWS <= 32 and DEPTH >= 128 and not P.backward
    row_tile, column_tile = place_of(tl.program_id(0), tl.cdiv(rows, ROWS) + P.groups, tl.cdiv(OUT, COLUMNS))
    group = 0
    first = row_tile * ROWS
    end = rows
    if P.groups > 0:
        group, first, end = _tile_of_group(sizes, rows, row_tile, P.groups, ROWS)
        if M.tabled:
            table += group * 256
    if first < end:
        x_rows = first + tl.arange(0, ROWS)
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        first_weight_row = wide(group) * P.height
        weight = (codes, scales, table)
        SPLIT_DEPTH: tl.constexpr = (IN + P.splits * DEPTH - 1) // (P.splits * DEPTH) * DEPTH
        accumulator = tl.zeros((COLUMNS, ROWS), tl.float32)
        for start in range(tl.program_id(1) * SPLIT_DEPTH, tl.minimum((tl.program_id(1) + 1) * SPLIT_DEPTH, IN), DEPTH):
            depths = start + _order(DEPTH, SHUFFLED)[None, :]
            x_pointers = x + wide(tl.minimum(x_rows, end - 1))[:, None] * IN + depths
            x_tile = tl.load(x_pointers) if IN % DEPTH == 0 else tl.load(x_pointers, depths < IN, 0.0)
            right = tl.trans(x_tile)
            if P.backward:
                weight_rows = first_weight_row + _at_most(start + tl.arange(0, DEPTH), P.height, DEPTH)
                left = tl.trans(load_matrix(weight, weight_rows, column_tile * COLUMNS, M, COLUMNS, right.dtype))
            else:
                weight_rows = first_weight_row + _at_most(columns, P.height, COLUMNS)
                left = load_matrix(weight, weight_rows, start, M, DEPTH, right.dtype)
                if SHUFFLED:
                    quads = tl.reshape(left, (COLUMNS, DEPTH // 128, 4, 16, 2))
                    left = tl.reshape(tl.permute(quads, (0, 1, 3, 2, 4)), (COLUMNS, DEPTH))
            # An FP8 matmul sums in fewer bits than f32 has, so each step's sum starts afresh.
            accumulator = (
                tl.dot(left, right, accumulator, max_num_imprecise_acc=DEPTH)
                if P.scaled
                else dot(left, right, accumulator)
            )
        if P.scaled:
            accumulator *= (
                tl.load(scales + columns, columns < OUT)[:, None] * tl.load(table + x_rows, x_rows < end)[None, :]
            )
        y_pointers = y + (wide(tl.program_id(1)) * rows + x_rows[None, :]) * OUT + columns[:, None]
        tl.store(y_pointers, accumulator, (x_rows[None, :] < end) & (columns[:, None] < OUT))


@triton.jit
def _order(DEPTH: tl.constexpr, SHUFFLED: tl.constexpr) -> Value:
    """The order of a step's terms.

    A tensor core deals a row's pairs to four threads in turn, so each would read single bytes of 4-bit codes.
    `SHUFFLED`, each gets 16 bytes that lie together, and it is the few rows of x that are read in pairs.
    """
    index = tl.arange(0, DEPTH)
    return (index // 128 * 64 + index // 2 % 4 * 16 + index // 8 % 16) * 2 + index % 2 if SHUFFLED else index


@triton.jit
def _at_most(index: Value, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    """Clamp an index to the last of `COUNT`, unless whole blocks cannot pass it."""
    return index if COUNT % BLOCK == 0 else tl.minimum(index, COUNT - 1)


@triton.jit
def _sizes_of(sizes: Value, GROUPS: tl.constexpr) -> Value:
    """The groups' indices, and their sizes."""
    groups = tl.arange(0, padded(GROUPS))
    return groups, tl.maximum(tl.load(sizes + groups, groups < GROUPS, 0), 0).to(tl.int32)


@triton.jit
def _rows_of(group: Value, groups: Value, counts: Value, rows: Value) -> Value:
    """The first row of a group, and its end."""
    first = tl.sum(tl.where(groups < group, counts, 0), 0)
    end = tl.sum(tl.where(groups <= group, counts, 0), 0)
    return first, tl.minimum(end, rows)


@triton.jit
def _tile_of_group(sizes: Value, rows: Value, tile: Value, GROUPS: tl.constexpr, ROWS: tl.constexpr) -> Value:
    """A tile's group, its first row, and the group's end. A tile after the last group starts beyond that end."""
    groups, counts = _sizes_of(sizes, GROUPS)
    tiles = (counts + ROWS - 1) // ROWS
    earlier_groups = tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32), 0)
    group = tl.minimum(earlier_groups, GROUPS - 1)
    first, end = _rows_of(group, groups, counts, rows)
    earlier_tiles = tl.sum(tl.where(groups < group, tiles, 0), 0)
    return group, first + (tile - earlier_tiles) * ROWS, end


@triton.jit
def weight_gradient(
    grad_output: Value, x: Value, sizes: Value,
    d_weight: Value,
    rows: Value, GROUPS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one expert's weight gradient, summed over that expert's tokens."""
    row_tile, column_tile = place_of(tl.program_id(0), tl.cdiv(HEIGHT, ROWS), tl.cdiv(WIDTH, COLUMNS))
    groups, counts = _sizes_of(sizes, GROUPS)
    first, end = _rows_of(tl.program_id(1), groups, counts, rows)
    weight_rows = row_tile * ROWS + tl.arange(0, ROWS)
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    accumulator = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, end, DEPTH):
        tokens = start + tl.arange(0, DEPTH)[:, None]
        grad_tile = tl.load(
            grad_output + wide(tokens) * HEIGHT + weight_rows[None, :],
            (tokens < end) & (weight_rows[None, :] < HEIGHT),
            0.0,
        )
        x_tile = tl.load(x + wide(tokens) * WIDTH + columns, (tokens < end) & (columns < WIDTH), 0.0)
        accumulator = dot(tl.trans(grad_tile), x_tile, accumulator)
    d_weight += (wide(tl.program_id(1)) * HEIGHT + weight_rows[:, None]) * WIDTH + columns
    tl.store(d_weight, accumulator, (weight_rows[:, None] < HEIGHT) & (columns < WIDTH))


@triton.jit
def add_splits(parts: Value, y: Value, size: Value, SPLITS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Add up the partial results of split-K, in a fixed order."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + wide(split) * size + offsets, offsets < size)
    tl.store(y + offsets, total, offsets < size)


@triton.jit
def expand(
    codes: Value, scales: Value, table: Value,
    dense: Value,
    height: Value, M: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantize a tile of a weight."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    first = tl.program_id(1) * COLUMNS
    tile = load_matrix((codes, scales, table), tl.minimum(rows, height - 1), first, M, COLUMNS, dense.dtype.element_ty)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(dense + wide(rows)[:, None] * M.width + columns, tile, (rows[:, None] < height) & (columns < M.width))


@triton.jit
def expand_adapted(
    codes: Value, scales: Value, table: Value, a: Value, b: Value,
    dense: Value,
    height: Value, scale: Value, M: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantize a tile of a weight, and add `scale * b @ a`."""
    DTYPE: tl.constexpr = dense.dtype.element_ty
    top = tl.program_id(1) * ROWS
    first = tl.program_id(0) * COLUMNS
    rows = top + tl.arange(0, ROWS)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    ranks = tl.arange(0, padded(RANK))[:, None]
    down = tl.load(a + ranks * M.width + columns, (ranks < RANK) & (columns < M.width), 0.0).to(DTYPE)
    up = (load_rows(b, RANK, top, height, ROWS, RANK, True) * scale).to(DTYPE)
    tile = load_matrix((codes, scales, table), tl.minimum(rows, height - 1), first, M, COLUMNS, DTYPE, True)
    tile += dot(up, down, None).to(DTYPE)
    tl.store(dense + wide(rows)[:, None] * M.width + columns, tile, (rows[:, None] < height) & (columns < M.width))


@triton.jit
def zero_rows(y_input: Value, ends: Value, y: Value, rows: Value, GROUPS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Zero the rows after the last group. `y` is the memory of `y_input`."""
    for row in range(tl.load(ends + GROUPS - 1) + tl.program_id(0), rows, tl.num_programs(0)):
        for start in range(0, WIDTH, 1024):
            columns = start + tl.arange(0, 1024)
            tl.store(y + wide(row) * WIDTH + columns, tl.zeros((1024,), y.dtype.element_ty), columns < WIDTH)
