"""Attention of a few queries over a cache. Several programs share each row's keys, and a second kernel joins them.

A program takes all the queries and heads of a key head together, so the cache is read once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from meshwright import QuantizedArray
from meshwright.arrays import Array
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.custom_vjp.attention import MAX_WINDOW
from meshwright.quantized import parts_of
from meshwright_kernels_gpu.kernels.grids import ceil_div, power_of_two
from meshwright_kernels_gpu.kernels.matrices import describe, load_matrix
from meshwright_kernels_gpu.kernels.primitives import LOG2E, Value, dot, load_part, padded, tanh, wide
from meshwright_kernels_gpu.launching import Output, chip_of, launch
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import tiled

_MOST_SPLITS = 64


class _Options(NamedTuple):
    quantizer: str
    block: int
    v_width: int
    window: int
    scale: float
    softcap: float


@dataclass(frozen=True)
class _Form:
    """`page` is 0 for a dense cache."""

    queries: int
    kv_heads: int
    group: int
    page: int
    window: bool
    softcap: bool


def decode_attention(
    q: Array,
    k: Array | QuantizedArray,
    v: Array | QuantizedArray,
    lengths: Array,
    pages: Array | None,
    *,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> Array:
    kind, keys = parts_of(k)
    _, values = parts_of(v)
    options = _Options(*kind, v.shape[3], min(window or 0, MAX_WINDOW), float(scale), float(softcap or 0))
    return _DECODE(options, q, *keys[:2], *values[:2], lengths, pages)[0]


def _forward(options: _Options, *arrays: Array) -> list[Array]:
    q, k, k_scales, v, v_scales, _, pages = arrays
    batch = q.shape[0]
    queries, kv_heads, group, width = map(int, q.shape[1:])
    form = _Form(
        queries, kv_heads, group, 0 if pages is None else int(k.shape[1]), options.window > 0, options.softcap > 0
    )
    capacity = k.shape[1] * (1 if pages is None else pages.shape[1])
    rows = batch * queries * kv_heads * group
    keys = describe(options.quantizer, options.block, width, k, k_scales, q)
    values = describe(options.quantizer, options.block, options.v_width, v, v_scales, q)

    def run(tile: Tile, *arrays: Array) -> list[Array]:
        blocks = ceil_div(queries * group, tile.rows)
        wanted = ceil_div(2 * chip_of(q).processors, max(1, batch * kv_heads * blocks))
        splits = min(wanted, ceil_div(capacity, 2 * tile.columns), _MOST_SPLITS)
        parts = [Output((rows, splits, options.v_width), "float32"), Output((rows, splits), "float32")]
        numbers = {"capacity": capacity, "slots": k.shape[0], "window": options.window, "scale": options.scale}
        constants = {"F": form, "K": keys, "V": values, "ROWS": tile.rows, "COLUMNS": tile.columns} | keys.options(tile)
        grid = batch * kv_heads, splits, blocks
        found = launch(decode_split, arrays, parts, grid, **numbers, softcap=options.softcap, **constants)
        output = Output((*q.shape[:4], options.v_width), q.dtype)
        return launch(
            decode_join, found, [output], (rows,), splits=splits, WIDTH=values.width, SPLITS=power_of_two(splits)
        )

    return list(tiled("decode_attention", str(power_of_two(width, 128)), form, run, *arrays))


_DECODE = CustomVJP("decode_attention", _Options, _forward)


@triton.jit
def decode_split(
    q: Value, k: Value, k_scales: Value, v: Value, v_scales: Value, lengths: Value, pages: Value,
    mixed: Value, lse: Value,
    capacity: Value, slots: Value, window: Value, scale: Value, softcap: Value,
    F: tl.constexpr, K: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    batch = tl.program_id(0) // F.kv_heads
    kv_head = tl.program_id(0) % F.kv_heads
    length = tl.minimum(tl.load(lengths + batch), capacity).to(tl.int32)
    own = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    query = tl.minimum(own // F.group, F.queries - 1)
    rows = ((wide(batch) * F.queries + query) * F.kv_heads + kv_head) * F.group + own % F.group
    positions = (length - F.queries + query)[:, None]
    queries = load_part(q, rows, 0, K.width, padded(K.width))
    oldest = tl.maximum(length - F.queries + 1 - window, 0) if F.window else 0
    share = tl.cdiv(tl.maximum(length - oldest, 0), tl.num_programs(1) * COLUMNS) * COLUMNS
    first = oldest + tl.program_id(1) * share
    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    result = tl.zeros((ROWS, padded(V.width)), tl.float32)
    for start in range(first, tl.minimum(first + share, length), COLUMNS):
        keys = start + tl.arange(0, COLUMNS)
        # What lies beyond the length may be anything, so it is not read.
        tokens = tl.minimum(keys, length - 1)
        if F.page > 0:
            page = tl.load(pages + wide(batch) * (capacity // F.page) + tokens // F.page)
            at = wide(tl.minimum(tl.maximum(page, 0), slots - 1)) * F.page + tokens % F.page
        else:
            at = wide(batch) * capacity + tokens
        at = at * F.kv_heads + kv_head
        others = load_matrix((k, k_scales, k), at, 0, K, padded(K.width), queries.dtype)
        scores = dot(queries, tl.trans(others), None) * scale
        if F.softcap:
            scores = tanh(scores * (1 / softcap)) * softcap
        seen = keys[None, :] <= positions
        if F.window:
            seen = seen & (keys[None, :] > positions - window)
        scores = tl.where(seen, scores * LOG2E, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        level = tl.where(higher == float("-inf"), 0.0, higher)
        weights = tl.exp2(scores - level[:, None])
        fading = tl.exp2(peak - level)
        peak = higher
        total = total * fading + tl.sum(weights, 1)
        values = load_matrix((v, v_scales, v), at, 0, V, padded(V.width), queries.dtype)
        result = dot(weights.to(values.dtype), values, result * fading[:, None])
    rows = rows * tl.num_programs(1) + tl.program_id(1)
    present = own < F.queries * F.group
    columns = tl.arange(0, padded(V.width))[None, :]
    result *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    tl.store(mixed + rows[:, None] * V.width + columns, result, present[:, None] & (columns < V.width))
    tl.store(lse + rows, peak + tl.log2(total), present)


@triton.jit
def decode_join(
    mixed: Value, lse: Value, output: Value, splits: Value, WIDTH: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """`lse` is in bits."""
    row = wide(tl.program_id(0))
    own = tl.arange(0, SPLITS)
    columns = tl.arange(0, padded(WIDTH))
    levels = tl.load(lse + row * splits + own, own < splits, float("-inf"))
    peak = tl.max(levels, 0)
    weights = tl.exp2(levels - tl.where(peak == float("-inf"), 0.0, peak))
    inside = (own[:, None] < splits) & (columns[None, :] < WIDTH)
    parts = tl.load(mixed + (row * splits + own[:, None]) * WIDTH + columns[None, :], inside, 0.0)
    result = tl.sum(parts * weights[:, None], 0) / tl.maximum(tl.sum(weights, 0), 1.0)
    tl.store(output + row * WIDTH + columns, result, columns < WIDTH)
