"""Attention's backward kernels. A score's gradient is its probability times (its value's slope - delta)."""

import triton
import triton.language as tl

from meshwright_kernels_gpu.kernels.attention.pairs import (
    block_of,
    count_tiles,
    dropped,
    head_of,
    nth_tile,
    pairs_of,
    scores_of,
    span_of,
    weights_of,
)
from meshwright_kernels_gpu.kernels.primitives import LOG2E, Value, dot, load_rows, padded, store_rows, wide


@triton.jit
def attention_dq(
    q: Value, k: Value, v: Value, bias: Value, mask: Value, q_ids: Value, k_ids: Value, offset: Value, seed: Value,
    d_output: Value, d_lse: Value, output: Value, lse: Value,
    dq: Value, levels: Value, deltas: Value, d_scores: Value,
    strides: Value, sizes: Value, factors: Value,
    F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, D_BIAS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a block of queries of one head. It also leaves their levels and deltas for the other kernel."""
    heads = sizes[0]
    length = sizes[2]
    kv_length = sizes[3]
    batch, head, first = block_of(heads, length, ROWS, True, heads // sizes[1])
    kv_head = head // (heads // sizes[1])
    k = head_of(k, batch, strides[4], kv_head, strides[6])
    v = head_of(v, batch, strides[8], kv_head, strides[10])
    pairs = pairs_of((bias, mask, q_ids, k_ids, offset, seed), strides, sizes, batch, head, F)
    span = span_of(pairs, sizes, first, F, ROWS, COLUMNS, False)
    queries = first + tl.arange(0, ROWS)
    row = wide(batch) * length * heads + head
    at = (wide(batch) * heads + head) * length + queries
    present = queries < length
    own = load_rows(head_of(q, batch, strides[0], head, strides[2]), strides[1], first, length, ROWS, F.width, True)
    slopes = load_rows(d_output + row * F.v_width, heads * F.v_width, first, length, ROWS, F.v_width, True)
    mixed = load_rows(output + row * F.v_width, heads * F.v_width, first, length, ROWS, F.v_width, True)
    delta = tl.sum(slopes.to(tl.float32) * mixed.to(tl.float32), 1) - tl.load(d_lse + at, present, 0.0)
    level = tl.load(lse + at, present, 0.0)
    level = tl.where(level == float("-inf"), float("inf"), level * LOG2E if F.plain else level)
    tl.store(levels + at, level, present)
    tl.store(deltas + at, delta, present)
    total = tl.zeros((ROWS, padded(F.width)), tl.float32)
    for EDGE in tl.static_range(2):
        for n in range(count_tiles(span, EDGE)):
            start = nth_tile(span, n, EDGE) * COLUMNS
            keys = start + tl.arange(0, COLUMNS)[None, :]
            others = load_rows(k, strides[5], start, kv_length, COLUMNS, F.width, EDGE)
            values = load_rows(v, strides[9], start, kv_length, COLUMNS, F.v_width, EDGE)
            raw = dot(own, tl.trans(others), None)
            change = dropped(dot(slopes, tl.trans(values), None), queries[:, None], keys, pairs, sizes, factors, F)
            scores, slope = scores_of(raw, start, queries[:, None], keys, pairs, strides, sizes, factors, F, EDGE)
            change = weights_of(scores, level[:, None], factors, F) * (change - delta[:, None])
            if D_BIAS:
                tl.store(d_scores + at[:, None] * kv_length + keys, change, present[:, None] & (keys < kv_length))
            total = dot((change * slope).to(others.dtype), others, total)
    store_rows(dq + row * F.width, heads * F.width, first, length, total * factors[0], F.width)


@triton.jit
def attention_dkv(
    q: Value, k: Value, v: Value, bias: Value, mask: Value, q_ids: Value, k_ids: Value, offset: Value, seed: Value,
    d_output: Value, levels: Value, deltas: Value,
    dk: Value, dv: Value,
    strides: Value, sizes: Value, factors: Value, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a block of keys of one key head, and meets every head of its group. Its tiles are transposed."""
    heads = sizes[0]
    kv_heads = sizes[1]
    length = sizes[2]
    kv_length = sizes[3]
    batch, kv_head, first = block_of(kv_heads, kv_length, COLUMNS, False, 1)
    extras = (bias, mask, q_ids, k_ids, offset, seed)
    group = heads // kv_heads
    span = span_of(pairs_of(extras, strides, sizes, batch, 0, F), sizes, first, F, COLUMNS, ROWS, True)
    keys = first + tl.arange(0, COLUMNS)[:, None]
    k = head_of(k, batch, strides[4], kv_head, strides[6])
    v = head_of(v, batch, strides[8], kv_head, strides[10])
    own = load_rows(k, strides[5], first, kv_length, COLUMNS, F.width, True)
    values = load_rows(v, strides[9], first, kv_length, COLUMNS, F.v_width, True)
    for_keys = tl.zeros((COLUMNS, padded(F.width)), tl.float32)
    for_values = tl.zeros((COLUMNS, padded(F.v_width)), tl.float32)
    for EDGE in tl.static_range(2):
        # One loop over tiles and heads, so that its pipeline fills once.
        for n in range(count_tiles(span, EDGE) * group):
            head = kv_head * group + n % group
            start = nth_tile(span, n // group, EDGE) * ROWS
            pairs = pairs_of(extras, strides, sizes, batch, head, F)
            queries = start + tl.arange(0, ROWS)
            base = head_of(q, batch, strides[0], head, strides[2])
            others = load_rows(base, strides[1], start, length, ROWS, F.width, EDGE)
            behind = d_output + (wide(batch) * length * heads + head) * F.v_width
            slopes = load_rows(behind, heads * F.v_width, start, length, ROWS, F.v_width, EDGE)
            at = (wide(batch) * heads + head) * length
            level = tl.load(levels + at + queries, queries < length, 0.0) if EDGE else tl.load(levels + at + queries)
            delta = tl.load(deltas + at + queries, queries < length, 0.0) if EDGE else tl.load(deltas + at + queries)
            raw = dot(own, tl.trans(others), None)
            scores, slope = scores_of(raw, start, queries[None, :], keys, pairs, strides, sizes, factors, F, EDGE)
            weights = weights_of(scores, level[None, :], factors, F)
            kept = dropped(weights, queries[None, :], keys, pairs, sizes, factors, F)
            for_values = dot(kept.to(slopes.dtype), slopes, for_values)
            change = dropped(dot(values, tl.trans(slopes), None), queries[None, :], keys, pairs, sizes, factors, F)
            for_keys = dot((weights * (change - delta[None, :]) * slope).to(others.dtype), others, for_keys)
    row = wide(batch) * kv_length * kv_heads + kv_head
    store_rows(dk + row * F.width, kv_heads * F.width, first, kv_length, for_keys * factors[0], F.width)
    store_rows(dv + row * F.v_width, kv_heads * F.v_width, first, kv_length, for_values, F.v_width)
