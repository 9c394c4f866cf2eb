"""What attention's three kernels share: which tiles a block meets, and each pair's score.

Their `strides` are four each of q, k, v, the bias and the mask. `sizes` are the heads, the key heads, both lengths,
the queries' offset, the window and dropout's threshold. `factors` are the scale, the soft-cap and dropout's gain.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from meshwright_kernels_gpu.kernels.attention.branches import SCAN_BLOCK, reach_of, seen_across_branches
from meshwright_kernels_gpu.kernels.primitives import LOG2E, Value, place_of, tanh, wide

_KV_HEADS_PER_BAND = tl.constexpr(16)


@dataclass(frozen=True)
class Form:
    """What is compiled into a kernel: the head sizes, and which features the call has.

    `plain` scores stay unscaled until the exponential, which saves a multiplication for each. A sequence has
    `id_rows` rows of ids: its segments, and then its branches and its positions if the call has those. `window` is one
    that counts indices, and `positions` one that counts positions.
    """

    width: int
    v_width: int
    causal: bool
    window: bool
    segments: bool
    branches: bool
    positions: bool
    id_rows: int
    mask: bool
    bias: bool
    softcap: bool
    dropout: bool
    offset_array: bool
    plain: bool


class Pairs(NamedTuple):
    """What masks, biases and drops the query-key pairs of one head of one sequence. `hashed` is dropout's state."""

    bias: Value
    mask: Value
    q_ids: Value
    k_ids: Value
    offset: Value
    hashed: Value


@triton.jit
def pairs_of(extras: Value, strides: Value, sizes: Value, batch: Value, head: Value, F: tl.constexpr) -> Value:
    bias, mask, q_ids, k_ids, offsets, seed = extras
    offset = tl.load(offsets) if F.offset_array else sizes[4]
    hashed = _hash(_hash(tl.load(seed).to(tl.uint32), batch), head) if F.dropout else 0
    return Pairs(
        head_of(bias, batch, strides[12], head, strides[13]),
        head_of(mask, batch, strides[16], head, strides[17]),
        q_ids + wide(batch) * sizes[2] * F.id_rows,
        k_ids + wide(batch) * sizes[3] * F.id_rows,
        offset,
        hashed,
    )


@triton.jit
def head_of(base: Value, batch: Value, batch_stride: Value, head: Value, head_stride: Value) -> Value:
    """The pointer to one head of one sequence."""
    return base + wide(batch) * batch_stride + wide(head) * head_stride


@triton.jit
def block_of(heads: Value, length: Value, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr, group: Value) -> Value:
    """This program's sequence, head and first position.

    Under a causal mask, the blocks that may be longest start first, so that no long one is left for the end. That
    holds within a band of heads, whose keys then share the cache. A `group` of heads has the same keys.
    """
    blocks = tl.cdiv(length, BLOCK)
    program = tl.program_id(0)
    batch_and_head, block = place_of(program, tl.num_programs(0) // blocks, blocks, _KV_HEADS_PER_BAND * group)
    batch = batch_and_head // heads
    head = batch_and_head % heads
    if LAST_FIRST:
        block = blocks - 1 - block
    return batch, head, block * BLOCK


@triton.jit
def span_of(
    pairs: Value, sizes: Value, first: Value, F: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr, KEYS: tl.constexpr
) -> Value:
    """The tiles that a block of `OWN` queries, or with `KEYS` of keys, meets in steps of `STEP`.

    Returns four indices of tiles: the first, the start and end of those that need no mask, and the end. Then
    the first tile and the size of a gap, where other branches lie. The four are counted as if the gap were not there.
    """
    if KEYS:
        own_length = sizes[3]
        other_length = sizes[2]
        own_ids = pairs.k_ids
        other_ids = pairs.q_ids
        below = -pairs.offset
        above = sizes[5] - 1 - pairs.offset
    else:
        own_length = sizes[2]
        other_length = sizes[3]
        own_ids = pairs.q_ids
        other_ids = pairs.k_ids
        below = pairs.offset - sizes[5] + 1
        above = pairs.offset
    last = tl.minimum(first + OWN, own_length) - 1
    start = 0
    full_start = 0
    full_end = other_length
    end = other_length
    if F.causal if KEYS else F.window:
        start = tl.maximum(first + below, 0)
        full_start = tl.maximum(last + below, 0)
    if F.window if KEYS else F.causal:
        full_end = tl.minimum(first + above + 1, other_length)
        end = tl.minimum(last + above + 1, other_length)
    if F.branches:
        own = own_ids + tl.minimum(first + tl.arange(0, OWN), last)
        start, end, unmasked, gap = reach_of(own, own_length, other_ids, other_length, start, end, sizes[5], F, KEYS)
        full_start = tl.maximum(tl.maximum(full_start, unmasked[0]), start)
        full_end = tl.minimum(full_end, unmasked[1])
    elif F.segments:
        ids = tl.load(own_ids + tl.minimum(first + tl.arange(0, OWN), last))
        start, end, is_one_segment = _among(other_ids, start, end, tl.min(ids, 0), tl.max(ids, 0))
        full_start = tl.maximum(full_start, start)
        full_end = tl.where(is_one_segment, tl.minimum(full_end, end), 0)
    start_tile = start // STEP
    end_tile = tl.where(end > start, tl.cdiv(end, STEP), start_tile)
    full_from = tl.minimum(tl.cdiv(full_start, STEP), end_tile)
    full_to = full_from if F.mask else tl.maximum(tl.maximum(full_end, 0) // STEP, full_from)
    gap_from = 0
    gap_size = 0
    if F.branches:
        gap_from = tl.cdiv(gap[0], STEP)
        gap_size = tl.maximum(gap[1] // STEP - gap_from, 0)
        start_tile = _without_gap(start_tile, gap_from, gap_size)
        full_from = _without_gap(full_from, gap_from, gap_size)
        full_to = _without_gap(full_to, gap_from, gap_size)
        end_tile = _without_gap(end_tile, gap_from, gap_size)
    return start_tile, full_from, full_to, end_tile, gap_from, gap_size


@triton.jit
def _without_gap(tile: Value, gap_from: Value, gap_size: Value) -> Value:
    return tile - tl.minimum(tl.maximum(tile - gap_from, 0), gap_size)


@triton.jit
def _among(ids: Value, start: Value, end: Value, min_id: Value, max_id: Value) -> Value:
    """The range that holds all ids from `min_id` to `max_id`, and whether it is one id with no gap."""
    low = tl.cast(end, tl.int32)
    high = tl.cast(start, tl.int32)
    hits = 0
    for first in range(start, end, SCAN_BLOCK):
        offsets = first + tl.arange(0, SCAN_BLOCK)
        block_ids = tl.load(ids + offsets, offsets < end, 0)
        hit = (offsets < end) & (block_ids >= min_id) & (block_ids <= max_id)
        low = tl.minimum(low, tl.min(tl.where(hit, offsets, end), 0))
        high = tl.maximum(high, tl.max(tl.where(hit, offsets + 1, 0), 0))
        hits += tl.sum(hit.to(tl.int32), 0)
    return tl.maximum(low, start), high, (min_id == max_id) & (hits == high - low)


@triton.jit
def count_tiles(span: Value, EDGE: tl.constexpr) -> Value:
    """The number of a span's tiles that are at an `EDGE`, and so need the mask, or else of those that are not."""
    start, full_start, full_end, end, _, _ = span
    return full_start - start + end - full_end if EDGE else full_end - full_start


@triton.jit
def nth_tile(span: Value, n: Value, F: tl.constexpr, EDGE: tl.constexpr) -> Value:
    """The index of the n-th of the tiles that `count_tiles` counts."""
    start, full_start, full_end, _, gap_from, gap_size = span
    tile = start + n + tl.where(n < full_start - start, 0, full_end - full_start) if EDGE else full_start + n
    if F.branches:
        tile += tl.where(tile >= gap_from, gap_size, 0)
    return tile


@triton.jit
def scores_of(
    raw_scores: Value,
    start: Value,
    queries: Value,
    keys: Value,
    pairs: Value,
    strides: Value,
    sizes: Value,
    factors: Value,
    F: tl.constexpr,
    EDGE: tl.constexpr,
) -> Value:
    """The masked scores, and the soft cap's derivative. `queries` and `keys` broadcast to the tile, in any order."""
    inside = (queries < sizes[2]) & (keys < sizes[3])
    scores = raw_scores if F.plain else raw_scores * factors[0]
    cap_derivative = 1.0
    if F.softcap:
        capped = tanh(scores * (1 / factors[1]))
        scores = capped * factors[1]
        cap_derivative = 1 - capped * capped
    if F.bias:
        scores += tl.load(pairs.bias + wide(queries) * strides[14] + keys * strides[15], inside, 0.0).to(tl.float32)
    if EDGE:
        # A row beyond the end is never stored, and needs no mask. Counted from the tile's start, columns are constants.
        if keys.shape[0] == 1:
            last = tl.minimum(queries + pairs.offset, sizes[3] - 1) if F.causal else sizes[3] - 1
            visible = tl.arange(0, raw_scores.shape[1])[None, :] <= last - start
        else:
            visible = tl.arange(0, raw_scores.shape[1])[None, :] < sizes[2] - start
            if F.causal:
                visible = visible & (tl.arange(0, raw_scores.shape[1])[None, :] >= keys - pairs.offset - start)
        if F.window:
            visible = visible & (keys > queries + pairs.offset - sizes[5])
        if F.segments:
            query_ids = tl.load(pairs.q_ids + queries, queries < sizes[2], 0)
            visible = visible & (query_ids == tl.load(pairs.k_ids + keys, keys < sizes[3], 0))
        if F.branches:
            visible = visible & seen_across_branches(queries, keys, pairs, sizes, F)
        if F.mask:
            visible = visible & (tl.load(pairs.mask + wide(queries) * strides[18] + keys * strides[19], inside, 0) != 0)
        scores = tl.where(visible, scores, float("-inf"))
    return scores, cap_derivative


@triton.jit
def as_level(score: Value, factors: Value, F: tl.constexpr) -> Value:
    """Convert a score to the unit in which `weights_of` subtracts it as a shift."""
    return score * (factors[0] * LOG2E) if F.plain else score


@triton.jit
def weights_of(scores: Value, shift: Value, factors: Value, F: tl.constexpr) -> Value:
    """exp(score - shift). A bias can be so large that it must be subtracted before it is multiplied."""
    return tl.exp2(scores * (factors[0] * LOG2E) - shift if F.plain else (scores - shift) * LOG2E)


@triton.jit
def dropped(
    x: Value, queries: Value, keys: Value, pairs: Value, sizes: Value, factors: Value, F: tl.constexpr
) -> Value:
    """Apply dropout, with the hash that `meshwright.kernels.masks` uses."""
    if F.dropout:
        draws = (_hash(_hash(pairs.hashed, queries + pairs.offset), keys) & 0xFFFFFF).to(tl.int32)
        x = tl.where(draws >= sizes[6], x * factors[2], 0.0)
    return x


@triton.jit
def _hash(state: Value, index: Value) -> Value:
    return _mix(_mix(state) + tl.cast(index, tl.uint32))


@triton.jit
def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
