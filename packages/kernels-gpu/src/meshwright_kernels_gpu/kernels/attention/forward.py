"""Attention's forward kernel: an online softmax. A program has a block of queries of one head."""

import triton
import triton.language as tl

from meshwright_kernels_gpu.kernels.attention.pairs import (
    as_level,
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
from meshwright_kernels_gpu.kernels.primitives import Value, dot, load_rows, padded, store_rows, wide


@triton.jit
def attention_forward(
    q: Value, k: Value, v: Value, bias: Value, mask: Value, q_ids: Value, k_ids: Value, offset: Value, seed: Value,
    output: Value, lse: Value, gains: Value,
    strides: Value, sizes: Value, factors: Value, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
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
    q_head = head_of(q, batch, strides[0], head, strides[2])
    q_tile = load_rows(q_head, strides[1], first, length, ROWS, F.width, True)
    running_max = tl.full((ROWS,), float("-inf"), tl.float32)
    running_sum = tl.zeros((ROWS,), tl.float32)
    accumulator = tl.zeros((ROWS, padded(F.v_width)), tl.float32)
    for EDGE in tl.static_range(2):
        for n in range(count_tiles(span, EDGE)):
            start = nth_tile(span, n, F, EDGE) * COLUMNS
            keys = start + tl.arange(0, COLUMNS)[None, :]
            k_tile = load_rows(k, strides[5], start, kv_length, COLUMNS, F.width, EDGE)
            raw_scores = dot(q_tile, tl.trans(k_tile), None)
            scores = scores_of(raw_scores, start, queries[:, None], keys, pairs, strides, sizes, factors, F, EDGE)[0]
            new_max = tl.maximum(running_max, tl.max(scores, 1))
            shift = as_level(new_max, factors, F)
            if EDGE or F.bias:
                shift = tl.where(new_max == float("-inf"), 0.0, shift)
            weights = weights_of(scores, shift[:, None], factors, F)
            rescale = weights_of(running_max, shift, factors, F)
            running_max = new_max
            running_sum = running_sum * rescale + tl.sum(weights, 1)
            weights = dropped(weights, queries[:, None], keys, pairs, sizes, factors, F)
            v_tile = load_rows(v, strides[9], start, kv_length, COLUMNS, F.v_width, EDGE)
            accumulator = dot(weights.to(v_tile.dtype), v_tile, accumulator * rescale[:, None])
    accumulator *= (1 / tl.where(running_sum == 0, 1.0, running_sum))[:, None]
    output += (wide(batch) * length * heads + head) * F.v_width
    store_rows(output, heads * F.v_width, first, length, accumulator, F.v_width)
    offsets = (wide(batch) * heads + head) * length + queries
    rounded_lse = (running_max * factors[0] if F.plain else running_max) + tl.log(running_sum)
    tl.store(lse + offsets, rounded_lse, queries < length)
    if F.bias:  # Beside a huge bias, the sum's logarithm is lost in the rounding. This factor makes up for it.
        tl.store(
            gains + offsets,
            tl.where(running_sum == 0, 1.0, tl.exp(rounded_lse - running_max) / running_sum),
            queries < length,
        )
