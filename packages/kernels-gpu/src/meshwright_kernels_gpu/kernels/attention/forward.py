"""Attention's forward kernel. A program has a block of queries of one head."""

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
    own = load_rows(head_of(q, batch, strides[0], head, strides[2]), strides[1], first, length, ROWS, F.width, True)
    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, padded(F.v_width)), tl.float32)
    for EDGE in tl.static_range(2):
        for n in range(count_tiles(span, EDGE)):
            start = nth_tile(span, n, EDGE) * COLUMNS
            keys = start + tl.arange(0, COLUMNS)[None, :]
            raw = dot(own, tl.trans(load_rows(k, strides[5], start, kv_length, COLUMNS, F.width, EDGE)), None)
            scores = scores_of(raw, start, queries[:, None], keys, pairs, strides, sizes, factors, F, EDGE)[0]
            higher = tl.maximum(peak, tl.max(scores, 1))
            level = as_level(higher, factors, F)
            if EDGE or F.bias:
                level = tl.where(higher == float("-inf"), 0.0, level)
            weights = weights_of(scores, level[:, None], factors, F)
            fading = weights_of(peak, level, factors, F)
            peak = higher
            total = total * fading + tl.sum(weights, 1)
            weights = dropped(weights, queries[:, None], keys, pairs, sizes, factors, F)
            values = load_rows(v, strides[9], start, kv_length, COLUMNS, F.v_width, EDGE)
            mixed = dot(weights.to(values.dtype), values, mixed * fading[:, None])
    mixed *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    output += (wide(batch) * length * heads + head) * F.v_width
    store_rows(output, heads * F.v_width, first, length, mixed, F.v_width)
    at = (wide(batch) * heads + head) * length + queries
    rounded = (peak * factors[0] if F.plain else peak) + tl.log(total)
    tl.store(lse + at, rounded, queries < length)
    if F.bias:  # Beside a huge bias, log(total) is lost in the rounding. This is the factor that makes up for it.
        tl.store(gains + at, tl.where(total == 0, 1.0, tl.exp(rounded - peak) / total), queries < length)
