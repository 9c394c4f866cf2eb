"""Decode attention over a cache, which is read as it lies: a token's heads side by side.

All query heads meet all key heads in one matmul, and the pairs that do not belong together are masked. The
matrix unit has that time to spare while it waits for memory.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from meshwright import QuantizedArray
from meshwright_kernels_tpu import blocks
from meshwright_kernels_tpu.blocks import LANES, ceil_div, fit_block, rounded_up
from meshwright_kernels_tpu.jax.launching import Refs, dot, iota, launch, padded, vmem_budget
from meshwright_kernels_tpu.jax.matrices import Format, block_scales

_MAX_PAGES = 16
_MAX_QUERIES = 128
_Cache = Array | QuantizedArray


def decode_attention(
    q: Array,
    k: _Cache,
    v: _Cache,
    lengths: Array,
    pages: Array | None,
    sinks: Array | None = None,
    *,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> Array:
    batch, queries, kv_heads, group, width = q.shape
    v_width = v.shape[3]
    capacity = k.shape[1] * (1 if pages is None else pages.shape[1])
    if not (batch and capacity and k.shape[0]):
        return jnp.zeros((*q.shape[:4], v_width), q.dtype)
    q, k, v = lax.stop_gradient((q, k, v))
    cache_format = Format.of(k) if isinstance(k, QuantizedArray) else None
    query_rows = queries * kv_heads * group
    height = fit_block(query_rows, _MAX_QUERIES, 16)
    entry_width = rounded_up(width, LANES) + rounded_up(v_width, LANES)

    def bytes_needed(keys: int) -> int:
        """Dequantizing by blocks makes much code, and many arrays at once."""
        bytes_per_element = 320 if cache_format and cache_format.block else 20
        return keys * kv_heads * (bytes_per_element * entry_width + 16 * height)

    max_keys = blocks.choose("decode_attention", vmem_budget(q), bytes_needed)["keys"]
    # A step reads several parts of `tokens` each: pages, or one run of a dense cache.
    if pages is None:
        tokens = min(k.shape[1], max_keys)
        parts = 1
    else:
        tokens = k.shape[1]
        parts = max(1, min(_MAX_PAGES, max_keys // tokens, pages.shape[1]))
    ends = jnp.clip(lengths, 0, capacity).astype(jnp.int32)
    reach = min(window or capacity, capacity)
    firsts = jnp.maximum(ends - queries - reach + 1, 0) // tokens
    lasts = jnp.maximum(ends - 1, 0) // tokens
    scalars = {"ends": ends, "firsts": firsts, "lasts": lasts}
    if pages is not None:
        scalars["pages"] = jnp.clip(pages, 0, k.shape[0] - 1).astype(jnp.int32).ravel()

    def locate_part(
        part: int, sequence: Any, _: Any, step: Any, ends: Any, firsts: Any, lasts: Any, *page_table: Any
    ) -> Any:
        """The page or sequence, and the block in it. After a sequence's end it stays, so nothing is fetched again."""
        part_index = jnp.minimum(firsts[sequence] + step * parts + part, lasts[sequence])
        if not page_table:
            return sequence, part_index
        page = page_table[0][sequence * (capacity // tokens) + part_index]
        return page, 0

    def kernel(refs: Refs) -> None:
        sequence = pl.program_id(0)
        step = pl.program_id(2)
        start = (refs.firsts[sequence] + step * parts) * tokens
        end = refs.ends[sequence]

        @pl.when(step == 0)
        def _() -> None:
            refs.peak[...] = jnp.full(refs.peak.shape, -jnp.inf, jnp.float32)
            zero_total = jnp.zeros_like(refs.total)
            zero_sums = jnp.zeros_like(refs.sums)
            refs.total[...] = zero_total
            refs.sums[...] = zero_sums

        @pl.when(start < end)
        def _() -> None:
            same_head = refs.queries[:, 1:2] == refs.keys[1:2]
            distance = refs.queries[:, :1] - refs.keys[:1] + (end - queries - start)
            scores = []
            for part in range(parts):
                part_scores = _query_key_matmul(refs.q[...], refs, f"k{part}", cache_format) * scale
                if softcap:
                    part_scores = softcap * jnp.tanh(part_scores * (1 / softcap))
                visible = same_head & (distance >= part * tokens) & (distance < part * tokens + reach)
                scores.append(jnp.where(visible, part_scores, -jnp.inf))
            peak = jnp.maximum(refs.peak[...], reduce(jnp.maximum, scores).max(1, keepdims=True))
            shift = jnp.where(peak == -jnp.inf, 0.0, peak)
            rescale = jnp.exp(refs.peak[...] - shift)
            weights = [jnp.exp(x - shift) for x in scores]
            refs.total[...] = rescale * refs.total[...] + reduce(jnp.add, weights).sum(1, keepdims=True)
            sums = rescale * refs.sums[...]
            for part, part_weights in enumerate(weights):
                filled = jnp.minimum(end - start - part * tokens, tokens) * kv_heads
                sums += _weighted_values(part_weights, refs, f"v{part}", cache_format, filled)
            refs.peak[...] = peak
            refs.sums[...] = sums

        @pl.when(step == pl.num_programs(2) - 1)
        def _() -> None:
            total = refs.total[...]
            if sinks is not None:  # If this overflows, the output is 0, as it should be.
                total += jnp.exp(refs.sinks[...] - jnp.where(total == 0, 0.0, refs.peak[...]))
            refs.output[...] = (refs.sums[...] * jnp.where(total == 0, 0.0, 1 / total)).astype(q.dtype)

    def query_spec(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, height, size), lambda sequence, block, *_: (sequence, block, 0))

    # The token and the key head of each query and of each key of a part.
    query = np.arange(rounded_up(query_rows, height), dtype=np.int32)
    key = np.arange(tokens * kv_heads, dtype=np.int32)
    query_places = jnp.asarray(np.stack([query // (kv_heads * group), query // group % kv_heads], 1))
    inputs = {
        "q": (padded(q.reshape(batch, query_rows, width), height, 1), query_spec(width)),
        "queries": (query_places, pl.BlockSpec((height, 2), lambda sequence, block, *_: (block, 0))),
        "keys": (jnp.asarray(np.stack(divmod(key, kv_heads))), pl.BlockSpec((2, len(key)), lambda *_: (0, 0))),
    }
    if sinks is not None:
        row_sinks = lax.stop_gradient(sinks).astype(jnp.float32).ravel()[query % (kv_heads * group), None]
        inputs["sinks"] = row_sinks, pl.BlockSpec((height, 1), lambda sequence, block, *_: (block, 0))
    for name, cache in (("k", k), ("v", v)):
        inputs |= _cache_inputs(name, cache, cache_format, len(key), parts, locate_part)
    output = launch(
        kernel,
        "decode_attention",
        parallel=(batch, ceil_div(query_rows, height)),
        in_order=((lasts - firsts).max() // parts + 1,),
        scalars=scalars,
        inputs=inputs,
        outputs={"output": (jax.ShapeDtypeStruct((batch, len(query), v_width), q.dtype), query_spec(v_width))},
        scratch={"peak": (height, 1), "total": (height, 1), "sums": (height, v_width)},
        operations=2 * batch * query_rows * kv_heads * reach * (width + v_width),
    )["output"]
    return output[:, :query_rows].reshape(*q.shape[:4], v_width)


def _cache_inputs(
    name: str, cache: _Cache, cache_format: Format | None, rows: int, parts: int, locate_part: Any
) -> dict[str, Any]:
    def merge_tokens_and_heads(x: Array) -> Array:
        return x.reshape(len(x), -1, x.shape[3])

    codes = merge_tokens_and_heads(cache.codes if isinstance(cache, QuantizedArray) else cache)
    inputs = {}
    if cache_format and isinstance(cache, QuantizedArray):
        scales = cache_format.scale_rows(merge_tokens_and_heads(block_scales(cache)), codes.shape[2])[:, 0]
    for part in range(parts):
        spec = pl.BlockSpec((None, rows, codes.shape[2]), lambda *indices, part=part: (*locate_part(part, *indices), 0))
        inputs[f"{name}{part}"] = codes, spec
        if cache_format:
            shape = None, scales.shape[1], rows
            spec = pl.BlockSpec(
                shape, lambda *indices, part=part: (locate_part(part, *indices)[0], 0, locate_part(part, *indices)[1])
            )
            inputs[f"{name}{part}_scales"] = scales, spec
    return inputs


def _query_key_matmul(q: Array, refs: Refs, name: str, cache_format: Format | None) -> Array:
    codes = getattr(refs, name)[...]
    if cache_format is None:
        return dot(q, codes, (1, 1))
    scales: Array = getattr(refs, f"{name}_scales")[...]
    if cache_format.block is None:  # A key's one scale can wait until after the matmul.
        return dot(q, cache_format.byte_levels(codes).astype(q.dtype), (1, 1)) * scales
    return dot(q, cache_format.dequantize_transposed(codes, scales, q.dtype)[: q.shape[1]])


def _weighted_values(weights: Array, refs: Refs, name: str, cache_format: Format | None, filled: Array) -> Array:
    """`weights @ values`. Entries after the first `filled` may hold anything, NaN too."""
    codes = getattr(refs, name)[...]
    dtype = refs.q.dtype
    if cache_format is None:
        values = jnp.where(iota(codes.shape, 0) < filled, codes.astype(jnp.float32), 0.0)
        return dot(weights.astype(dtype), values.astype(dtype))
    scales = getattr(refs, f"{name}_scales")[...]
    scales = jnp.where(iota(scales.shape, 1) < filled, scales, 0.0)
    if cache_format.block is None:
        return dot((weights * scales).astype(dtype), cache_format.byte_levels(codes).astype(dtype))
    return dot(
        weights.astype(dtype), cache_format.dequantize_transposed(codes, scales, dtype)[: refs.sums.shape[1]], (1, 1)
    )
