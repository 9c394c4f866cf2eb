"""The products' kernels."""

from dataclasses import dataclass

import triton
import triton.language as tl

from meshwright_kernels_gpu.kernels.matrices import load_matrix
from meshwright_kernels_gpu.kernels.primitives import Value, dot, load_rows, padded, place_of, wide


@dataclass(frozen=True)
class Product:
    """`height` counts the rows of a weight. With no `groups`, it is a single one."""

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
    """It finds the transpose: tensor cores take their left operand from registers, and few rows on the right."""
    SUMMED: tl.constexpr = P.height if P.backward else M.width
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
        own = first + tl.arange(0, ROWS)
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        base = wide(group) * P.height
        weight = (codes, scales, table)
        SHARE: tl.constexpr = (SUMMED + P.splits * DEPTH - 1) // (P.splits * DEPTH) * DEPTH
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        for start in range(tl.program_id(1) * SHARE, tl.minimum((tl.program_id(1) + 1) * SHARE, SUMMED), DEPTH):
            summed = start + _order(DEPTH, SHUFFLED)[None, :]
            places = x + wide(tl.minimum(own, end - 1))[:, None] * SUMMED + summed
            right = tl.trans(tl.load(places) if SUMMED % DEPTH == 0 else tl.load(places, summed < SUMMED, 0.0))
            if P.backward:
                at = base + _at_most(start + tl.arange(0, DEPTH), P.height, DEPTH)
                left = tl.trans(load_matrix(weight, at, column_tile * COLUMNS, M, COLUMNS, right.dtype))
            else:
                left = load_matrix(weight, base + _at_most(columns, P.height, COLUMNS), start, M, DEPTH, right.dtype)
                if SHUFFLED:
                    quads = tl.reshape(left, (COLUMNS, DEPTH // 128, 4, 16, 2))
                    left = tl.reshape(tl.permute(quads, (0, 1, 3, 2, 4)), (COLUMNS, DEPTH))
            # FP8 products are summed in fewer bits than f32 has, so each step's sum starts afresh.
            total = tl.dot(left, right, total, max_num_imprecise_acc=DEPTH) if P.scaled else dot(left, right, total)
        if P.scaled:
            total *= tl.load(scales + columns, columns < OUT)[:, None] * tl.load(table + own, own < end)[None, :]
        results = y + (wide(tl.program_id(1)) * rows + own[None, :]) * OUT + columns[:, None]
        tl.store(results, total, (own[None, :] < end) & (columns[:, None] < OUT))


@triton.jit
def _order(DEPTH: tl.constexpr, SHUFFLED: tl.constexpr) -> Value:
    """Of a step's terms. A tensor core deals a row's pairs to four threads in turn, so each would read single bytes
    of 4-bit codes. Shuffled, each gets 16 bytes that lie together, and it is the few rows of x that are read in pairs.
    """
    at = tl.arange(0, DEPTH)
    return (at // 128 * 64 + at // 2 % 4 * 16 + at // 8 % 16) * 2 + at % 2 if SHUFFLED else at


@triton.jit
def _at_most(index: Value, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> Value:
    return index if COUNT % BLOCK == 0 else tl.minimum(index, COUNT - 1)


@triton.jit
def _sizes_of(sizes: Value, GROUPS: tl.constexpr) -> Value:
    groups = tl.arange(0, padded(GROUPS))
    return groups, tl.maximum(tl.load(sizes + groups, groups < GROUPS, 0), 0).to(tl.int32)


@triton.jit
def _rows_of(group: Value, groups: Value, counts: Value, rows: Value) -> Value:
    first = tl.sum(tl.where(groups < group, counts, 0), 0)
    end = tl.sum(tl.where(groups <= group, counts, 0), 0)
    return first, tl.minimum(end, rows)


@triton.jit
def _tile_of_group(sizes: Value, rows: Value, tile: Value, GROUPS: tl.constexpr, ROWS: tl.constexpr) -> Value:
    """Its group, its first row, and the end of the group. A tile after the last group starts beyond that end."""
    groups, counts = _sizes_of(sizes, GROUPS)
    tiles = (counts + ROWS - 1) // ROWS
    group = tl.minimum(tl.sum((tl.cumsum(tiles, 0) <= tile).to(tl.int32), 0), GROUPS - 1)
    first, end = _rows_of(group, groups, counts, rows)
    return group, first + (tile - tl.sum(tl.where(groups < group, tiles, 0), 0)) * ROWS, end


@triton.jit
def weight_gradient(
    dy: Value, x: Value, sizes: Value,
    d_weight: Value,
    rows: Value, GROUPS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of one expert's, summed over that expert's rows."""
    row_tile, column_tile = place_of(tl.program_id(0), tl.cdiv(HEIGHT, ROWS), tl.cdiv(WIDTH, COLUMNS))
    groups, counts = _sizes_of(sizes, GROUPS)
    first, end = _rows_of(tl.program_id(1), groups, counts, rows)
    own = row_tile * ROWS + tl.arange(0, ROWS)
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, end, DEPTH):
        tokens = start + tl.arange(0, DEPTH)[:, None]
        left = tl.load(dy + wide(tokens) * HEIGHT + own[None, :], (tokens < end) & (own[None, :] < HEIGHT), 0.0)
        right = tl.load(x + wide(tokens) * WIDTH + columns, (tokens < end) & (columns < WIDTH), 0.0)
        total = dot(tl.trans(left), right, total)
    d_weight += (wide(tl.program_id(1)) * HEIGHT + own[:, None]) * WIDTH + columns
    tl.store(d_weight, total, (own[:, None] < HEIGHT) & (columns < WIDTH))


@triton.jit
def add_splits(parts: Value, y: Value, size: Value, SPLITS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + wide(split) * size + at, at < size)
    tl.store(y + at, total, at < size)


@triton.jit
def expand(
    codes: Value, scales: Value, table: Value,
    dense: Value,
    height: Value, M: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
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
    """The weight plus scale * b @ a."""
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
def zero_rows(given: Value, ends: Value, y: Value, rows: Value, GROUPS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """`y` is `given`."""
    for row in range(tl.load(ends + GROUPS - 1) + tl.program_id(0), rows, tl.num_programs(0)):
        for start in range(0, WIDTH, 1024):
            columns = start + tl.arange(0, 1024)
            tl.store(y + wide(row) * WIDTH + columns, tl.zeros((1024,), y.dtype.element_ty), columns < WIDTH)
