"""Attention over branches that share a prefix: which tokens a block meets, and which pairs are seen.

A sequence's ids are rows of its length: the segments, the branches, and under a window the positions.
"""

import triton
import triton.language as tl

from meshwright_kernels_gpu.kernels.primitives import Value

#: How many ids a scan reads at a time.
SCAN_BLOCK = tl.constexpr(1024)
_MAX_ID = tl.constexpr(2**31 - 1)


@triton.jit
def seen_across_branches(queries: Value, keys: Value, pairs: Value, sizes: Value, F: tl.constexpr) -> Value:
    """Where the key is of the prefix or of the query's branch, and within the window by position."""
    query_branches = tl.load(pairs.q_ids + sizes[2] + queries, queries < sizes[2], 0)
    key_branches = tl.load(pairs.k_ids + sizes[3] + keys, keys < sizes[3], 0)
    seen = (key_branches == 0) | (key_branches == query_branches)
    if F.positions:
        query_positions = tl.load(pairs.q_ids + 2 * sizes[2] + queries, queries < sizes[2], 0)
        key_positions = tl.load(pairs.k_ids + 2 * sizes[3] + keys, keys < sizes[3], 0)
        seen = seen & (key_positions > query_positions - sizes[5])
    return seen


@triton.jit
def reach_of(
    own: Value, own_length: Value, others: Value, other_length: Value, start: Value, end: Value, window: Value,
    F: tl.constexpr, KEYS: tl.constexpr,
) -> Value:  # fmt: skip
    """Narrow the range of tokens that a block of queries, or with `KEYS` of keys, meets.

    `own` points to each of the block's segment ids, and `others` to the first of the other side's. Returns the new
    start and end, a range in which the ids hide no pair, and a range in which they hide all. Either may be empty.
    """
    ids = tl.load(own)
    segments = (tl.min(ids, 0), tl.max(ids, 0))
    branches = tl.load(own + own_length)
    last_branch = tl.max(branches, 0)
    first_branch = tl.min(tl.where(branches == 0, _MAX_ID, branches), 0)  # Not counting the prefix.
    is_one_segment = segments[0] == segments[1]
    is_one_branch = is_one_segment & (tl.min(branches, 0) == last_branch)
    limits = (0, 0)
    if F.positions:
        positions = tl.load(own + 2 * own_length)
        if KEYS:
            limits = (tl.max(positions, 0) + window, tl.min(positions, 0) + window)
        else:
            limits = (tl.min(positions, 0) - window, tl.max(positions, 0) - window)
    if KEYS:  # Every branch sees a prefix.
        has_prefix = tl.max((branches == 0).to(tl.int32), 0) > 0
        wanted = (tl.where(has_prefix, -_MAX_ID - 1, first_branch), tl.where(has_prefix, _MAX_ID, last_branch))
        low, high, unmasked = _scan(others, other_length, start, end, segments, wanted, limits, is_one_branch, F, KEYS)
        gap = (low, low)
    else:
        prefix = _scan(others, other_length, start, end, segments, (0, 0), limits, is_one_segment, F, KEYS)
        wanted = (first_branch, last_branch)
        branch = _scan(others, other_length, start, end, segments, wanted, limits, is_one_branch, F, KEYS)
        low = tl.minimum(prefix[0], branch[0])
        high = tl.maximum(prefix[1], branch[1])
        gap = (prefix[1], branch[0])
        # A span has one range without a mask, so it takes the longer.
        takes_prefix = prefix[2][1] - prefix[2][0] >= branch[2][1] - branch[2][0]
        unmasked = (
            tl.where(takes_prefix, prefix[2][0], branch[2][0]),
            tl.where(takes_prefix, prefix[2][1], branch[2][1]),
        )
    return low, high, unmasked, gap


@triton.jit
def _scan(
    ids: Value, length: Value, start: Value, end: Value, segments: Value, branches: Value, limits: Value,
    is_uniform: Value, F: tl.constexpr, KEYS: tl.constexpr,
) -> Value:  # fmt: skip
    """The start and end of the tokens that the block may meet, and a range of those that all of the block meets.

    `segments` and `branches` are the least and the greatest ids that match. `limits` are the positions at which the
    window ends for all of the block, and for some of it. Unless the block `is_uniform`, the second range is empty.
    """
    low = tl.cast(end, tl.int32)
    high = tl.cast(start, tl.int32)
    sure_low = low
    sure_high = high
    sure_hits = 0
    for first in range(start, end, SCAN_BLOCK):
        offsets = first + tl.arange(0, SCAN_BLOCK)
        inside = offsets < end
        segment_ids = tl.load(ids + offsets, inside, 0)
        branch_ids = tl.load(ids + length + offsets, inside, 0)
        hit = inside & (segment_ids >= segments[0]) & (segment_ids <= segments[1])
        hit = hit & (branch_ids >= branches[0]) & (branch_ids <= branches[1])
        sure = hit
        if F.positions:
            positions = tl.load(ids + 2 * length + offsets, inside, 0)
            sure = hit & (positions < limits[1] if KEYS else positions > limits[1])
            hit = hit & (positions < limits[0] if KEYS else positions > limits[0])
        low = tl.minimum(low, tl.min(tl.where(hit, offsets, end), 0))
        high = tl.maximum(high, tl.max(tl.where(hit, offsets + 1, 0), 0))
        sure_low = tl.minimum(sure_low, tl.min(tl.where(sure, offsets, end), 0))
        sure_high = tl.maximum(sure_high, tl.max(tl.where(sure, offsets + 1, 0), 0))
        sure_hits += tl.sum(sure.to(tl.int32), 0)
    has_no_gap = is_uniform & (sure_hits > 0) & (sure_hits == sure_high - sure_low)
    return tl.maximum(low, start), high, (sure_low, tl.where(has_no_gap, sure_high, 0))
