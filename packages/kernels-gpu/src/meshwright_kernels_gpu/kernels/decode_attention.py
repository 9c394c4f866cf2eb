"""Decode attention, split along the keys: several programs share a sequence's cache, and a second kernel merges them.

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
from meshwright_kernels_gpu.kernels.grids import ceil_div, next_power_of_two
from meshwright_kernels_gpu.kernels.matrices import describe_matrix, load_matrix
from meshwright_kernels_gpu.kernels.primitives import LOG2E, Value, dot, load_part, padded, tanh, wide
from meshwright_kernels_gpu.launching import Output, chip_of, launch
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned

_MAX_SPLITS = 64


class _Options(NamedTuple):
    quantizer: str
    block: int
    v_width: int
    window: int
    scale: float
    softcap: float


@dataclass(frozen=True)
class _Form:
    """What is compiled into the kernel. `page` is the page size, or 0 for a dense cache."""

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
    sinks: Array | None = None,
    *,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> Array:
    (quantizer, block_size), keys = parts_of(k)
    _, values = parts_of(v)
    options = _Options(
        quantizer, block_size, v.shape[3], min(window or 0, MAX_WINDOW), float(scale), float(softcap or 0)
    )
    return _DECODE(options, q, *keys[:2], *values[:2], lengths, pages, sinks)[0]


def _forward(options: _Options, *arrays: Array) -> list[Array]:
    q, k, k_scales, v, v_scales, _, pages, sinks = arrays
    batch = q.shape[0]
    queries, kv_heads, group, width = map(int, q.shape[1:])
    page_size = 0 if pages is None else int(k.shape[1])
    form = _Form(queries, kv_heads, group, page_size, options.window > 0, options.softcap > 0)
    capacity = k.shape[1] * (1 if pages is None else pages.shape[1])
    rows = batch * queries * kv_heads * group
    keys = describe_matrix(options.quantizer, options.block, width, k, k_scales, q)
    values = describe_matrix(options.quantizer, options.block, options.v_width, v, v_scales, q)

    def run(tile: Tile, *arrays: Array) -> list[Array]:
        blocks = ceil_div(queries * group, tile.rows)
        # Enough splits to give each processor two programs, if each split then has two steps.
        target_splits = ceil_div(2 * chip_of(q).processors, max(1, batch * kv_heads * blocks))
        splits = min(target_splits, ceil_div(capacity, 2 * tile.columns), _MAX_SPLITS)
        split_results = launch(
            decode_split,
            arrays[:-1],
            [Output((rows, splits, options.v_width), "float32"), Output((rows, splits), "float32")],
            (batch * kv_heads, splits, blocks),
            capacity=capacity,
            slots=k.shape[0],
            window=options.window,
            scale=options.scale,
            softcap=options.softcap,
            F=form,
            K=keys,
            V=values,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            **keys.options(tile),
        )
        return launch(
            decode_join,
            [*split_results, arrays[-1]],
            [Output((*q.shape[:4], options.v_width), q.dtype)],
            (rows,),
            splits=splits,
            WIDTH=values.width,
            SPLITS=next_power_of_two(splits),
            SINKS=0 if sinks is None else kv_heads * group,
        )

    variant = str(next_power_of_two(width, 128))
    return list(run_tuned("decode_attention", variant, form, run, *arrays))


_DECODE = CustomVJP("decode_attention", _Options, _forward)


@triton.jit
def decode_split(
    q: Value, k: Value, k_scales: Value, v: Value, v_scales: Value, lengths: Value, pages: Value,
    split_outputs: Value, lse: Value,
    capacity: Value, slots: Value, window: Value, scale: Value, softcap: Value,
    F: tl.constexpr, K: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Attention over one split of a sequence's keys, with its log-sum-exp in base 2."""
    batch = tl.program_id(0) // F.kv_heads
    kv_head = tl.program_id(0) % F.kv_heads
    length = tl.minimum(tl.load(lengths + batch), capacity).to(tl.int32)
    tile_rows = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    query = tl.minimum(tile_rows // F.group, F.queries - 1)
    rows = ((wide(batch) * F.queries + query) * F.kv_heads + kv_head) * F.group + tile_rows % F.group
    positions = (length - F.queries + query)[:, None]
    q_tile = load_part(q, rows, 0, K.width, padded(K.width))
    oldest = tl.maximum(length - F.queries + 1 - window, 0) if F.window else 0
    split_length = tl.cdiv(tl.maximum(length - oldest, 0), tl.num_programs(1) * COLUMNS) * COLUMNS
    first = oldest + tl.program_id(1) * split_length
    running_max = tl.full((ROWS,), float("-inf"), tl.float32)
    running_sum = tl.zeros((ROWS,), tl.float32)
    accumulator = tl.zeros((ROWS, padded(V.width)), tl.float32)
    for start in range(first, tl.minimum(first + split_length, length), COLUMNS):
        keys = start + tl.arange(0, COLUMNS)
        # What lies beyond the length may be anything, so it is not read.
        tokens = tl.minimum(keys, length - 1)
        if F.page > 0:
            page = tl.load(pages + wide(batch) * (capacity // F.page) + tokens // F.page)
            cache_rows = wide(tl.minimum(tl.maximum(page, 0), slots - 1)) * F.page + tokens % F.page
        else:
            cache_rows = wide(batch) * capacity + tokens
        cache_rows = cache_rows * F.kv_heads + kv_head
        k_tile = load_matrix((k, k_scales, k), cache_rows, 0, K, padded(K.width), q_tile.dtype)
        scores = dot(q_tile, tl.trans(k_tile), None) * scale
        if F.softcap:
            scores = tanh(scores * (1 / softcap)) * softcap
        visible = keys[None, :] <= positions
        if F.window:
            visible = visible & (keys[None, :] > positions - window)
        scores = tl.where(visible, scores * LOG2E, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)
        weights = tl.exp2(scores - shift[:, None])
        rescale = tl.exp2(running_max - shift)
        running_max = new_max
        running_sum = running_sum * rescale + tl.sum(weights, 1)
        v_tile = load_matrix((v, v_scales, v), cache_rows, 0, V, padded(V.width), q_tile.dtype)
        accumulator = dot(weights.to(v_tile.dtype), v_tile, accumulator * rescale[:, None])
    rows = rows * tl.num_programs(1) + tl.program_id(1)
    present = tile_rows < F.queries * F.group
    columns = tl.arange(0, padded(V.width))[None, :]
    accumulator *= (1 / tl.where(running_sum == 0, 1.0, running_sum))[:, None]
    tl.store(split_outputs + rows[:, None] * V.width + columns, accumulator, present[:, None] & (columns < V.width))
    tl.store(lse + rows, running_max + tl.log2(running_sum), present)


@triton.jit
def decode_join(
    split_outputs: Value, lse: Value, sinks: Value, output: Value, splits: Value,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, SINKS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the splits of one query and head, weighted by their `lse`, which is in base 2. `SINKS` counts those."""
    row = wide(tl.program_id(0))
    split_ids = tl.arange(0, SPLITS)
    columns = tl.arange(0, padded(WIDTH))
    split_lse = tl.load(lse + row * splits + split_ids, split_ids < splits, float("-inf"))
    max_lse = tl.max(split_lse, 0)
    shift = tl.where(max_lse == float("-inf"), 0.0, max_lse)
    weights = tl.exp2(split_lse - shift)
    total = tl.maximum(tl.sum(weights, 0), 1.0)
    if SINKS > 0:  # If this overflows, the output is 0, as it should be.
        total += tl.exp2(tl.load(sinks + row % SINKS).to(tl.float32) * LOG2E - shift)
    inside = (split_ids[:, None] < splits) & (columns[None, :] < WIDTH)
    parts = tl.load(split_outputs + (row * splits + split_ids[:, None]) * WIDTH + columns[None, :], inside, 0.0)
    result = tl.sum(parts * weights[:, None], 0) / total
    tl.store(output + row * WIDTH + columns, result, columns < WIDTH)
