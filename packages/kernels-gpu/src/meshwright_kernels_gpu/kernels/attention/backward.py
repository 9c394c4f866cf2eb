"""Attention's backward kernels.

A score's gradient is `probability * (d_probability - delta)`, where a query's delta is `sum(grad_output * output)` less
the gradient of its log-sum-exp.
"""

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
    grad_output: Value, d_lse: Value, output: Value, lse: Value,
    dq: Value, shifts: Value, deltas: Value, d_scores: Value,
    strides: Value, sizes: Value, factors: Value,
    F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, D_BIAS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a block of queries of one head. It also stores their shifts and deltas for `attention_dkv`."""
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
    offsets = (wide(batch) * heads + head) * length + queries
    present = queries < length
    q_head = head_of(q, batch, strides[0], head, strides[2])
    q_tile = load_rows(q_head, strides[1], first, length, ROWS, F.width, True)
    grad_tile = load_rows(grad_output + row * F.v_width, heads * F.v_width, first, length, ROWS, F.v_width, True)
    output_tile = load_rows(output + row * F.v_width, heads * F.v_width, first, length, ROWS, F.v_width, True)
    delta = tl.sum(grad_tile.to(tl.float32) * output_tile.to(tl.float32), 1) - tl.load(d_lse + offsets, present, 0.0)
    shift = tl.load(lse + offsets, present, 0.0)
    shift = tl.where(shift == float("-inf"), float("inf"), shift * LOG2E if F.plain else shift)
    tl.store(shifts + offsets, shift, present)
    tl.store(deltas + offsets, delta, present)
    dq_tile = tl.zeros((ROWS, padded(F.width)), tl.float32)
    for EDGE in tl.static_range(2):
        for n in range(count_tiles(span, EDGE)):
            start = nth_tile(span, n, F, EDGE) * COLUMNS
            keys = start + tl.arange(0, COLUMNS)[None, :]
            k_tile = load_rows(k, strides[5], start, kv_length, COLUMNS, F.width, EDGE)
            v_tile = load_rows(v, strides[9], start, kv_length, COLUMNS, F.v_width, EDGE)
            raw_scores = dot(q_tile, tl.trans(k_tile), None)
            d_probs = dot(grad_tile, tl.trans(v_tile), None)
            d_probs = dropped(d_probs, queries[:, None], keys, pairs, sizes, factors, F)
            scores, cap_derivative = scores_of(
                raw_scores, start, queries[:, None], keys, pairs, strides, sizes, factors, F, EDGE
            )
            probs = weights_of(scores, shift[:, None], factors, F)
            ds = probs * (d_probs - delta[:, None])
            if D_BIAS:
                tl.store(d_scores + offsets[:, None] * kv_length + keys, ds, present[:, None] & (keys < kv_length))
            dq_tile = dot((ds * cap_derivative).to(k_tile.dtype), k_tile, dq_tile)
    store_rows(dq + row * F.width, heads * F.width, first, length, dq_tile * factors[0], F.width)


@triton.jit
def attention_dkv(
    q: Value, k: Value, v: Value, bias: Value, mask: Value, q_ids: Value, k_ids: Value, offset: Value, seed: Value,
    grad_output: Value, shifts: Value, deltas: Value,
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
    k_tile = load_rows(k, strides[5], first, kv_length, COLUMNS, F.width, True)
    v_tile = load_rows(v, strides[9], first, kv_length, COLUMNS, F.v_width, True)
    dk_tile = tl.zeros((COLUMNS, padded(F.width)), tl.float32)
    dv_tile = tl.zeros((COLUMNS, padded(F.v_width)), tl.float32)
    for EDGE in tl.static_range(2):
        # One loop over tiles and heads, so that its pipeline fills once.
        for n in range(count_tiles(span, EDGE) * group):
            head = kv_head * group + n % group
            start = nth_tile(span, n // group, F, EDGE) * ROWS
            pairs = pairs_of(extras, strides, sizes, batch, head, F)
            queries = start + tl.arange(0, ROWS)
            q_head = head_of(q, batch, strides[0], head, strides[2])
            q_tile = load_rows(q_head, strides[1], start, length, ROWS, F.width, EDGE)
            grad_head = grad_output + (wide(batch) * length * heads + head) * F.v_width
            grad_tile = load_rows(grad_head, heads * F.v_width, start, length, ROWS, F.v_width, EDGE)
            row = (wide(batch) * heads + head) * length
            shift = tl.load(shifts + row + queries, queries < length, 0.0) if EDGE else tl.load(shifts + row + queries)
            delta = tl.load(deltas + row + queries, queries < length, 0.0) if EDGE else tl.load(deltas + row + queries)
            raw_scores = dot(k_tile, tl.trans(q_tile), None)
            scores, cap_derivative = scores_of(
                raw_scores, start, queries[None, :], keys, pairs, strides, sizes, factors, F, EDGE
            )
            probs = weights_of(scores, shift[None, :], factors, F)
            kept_probs = dropped(probs, queries[None, :], keys, pairs, sizes, factors, F)
            dv_tile = dot(kept_probs.to(grad_tile.dtype), grad_tile, dv_tile)
            d_probs = dot(v_tile, tl.trans(grad_tile), None)
            d_probs = dropped(d_probs, queries[None, :], keys, pairs, sizes, factors, F)
            d_raw_scores = probs * (d_probs - delta[None, :]) * cap_derivative
            dk_tile = dot(d_raw_scores.to(q_tile.dtype), q_tile, dk_tile)
    kv_row = wide(batch) * kv_length * kv_heads + kv_head
    store_rows(dk + kv_row * F.width, kv_heads * F.width, first, kv_length, dk_tile * factors[0], F.width)
    store_rows(dv + kv_row * F.v_width, kv_heads * F.v_width, first, kv_length, dv_tile, F.v_width)
