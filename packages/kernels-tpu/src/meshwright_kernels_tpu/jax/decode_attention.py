"""Attention over a cache, which is read as it lies: a token's heads side by side.

All query heads meet all key heads in one product, and the pairs that do not belong together are masked. The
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
from meshwright_kernels_tpu.blocks import LANES, ceil_div, fitted, rounded_up
from meshwright_kernels_tpu.jax.launching import Refs, dot, iota, launch, padded, vmem_room
from meshwright_kernels_tpu.jax.matrices import Format, block_scales

_MOST_PAGES = 16
_MOST_QUERIES = 128
_Cache = Array | QuantizedArray


def decode_attention(
    q: Array,
    k: _Cache,
    v: _Cache,
    lengths: Array,
    pages: Array | None,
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
    kind = Format.of(k) if isinstance(k, QuantizedArray) else None
    count = queries * kv_heads * group
    height = fitted(count, _MOST_QUERIES, 16)
    entry = rounded_up(width, LANES) + rounded_up(v_width, LANES)

    def needs(keys: int) -> int:
        """Dequantizing by blocks makes much code, and many arrays at once."""
        return keys * kv_heads * ((320 if kind and kind.block else 20) * entry + 16 * height)

    most = blocks.choose("decode_attention", vmem_room(q), needs)
    # A step reads several parts of `tokens` each: pages, or one run of a dense cache.
    tokens = min(k.shape[1], most["keys"]) if pages is None else k.shape[1]
    parts = 1 if pages is None else max(1, min(_MOST_PAGES, most["keys"] // tokens, pages.shape[1]))
    ends = jnp.clip(lengths, 0, capacity).astype(jnp.int32)
    reach = min(window or capacity, capacity)
    firsts = jnp.maximum(ends - queries - reach + 1, 0) // tokens
    lasts = jnp.maximum(ends - 1, 0) // tokens
    scalars = {"ends": ends, "firsts": firsts, "lasts": lasts}
    if pages is not None:
        scalars["pages"] = jnp.clip(pages, 0, k.shape[0] - 1).astype(jnp.int32).ravel()

    def place(part: int, row: Any, _: Any, step: Any, ends: Any, firsts: Any, lasts: Any, *table: Any) -> Any:
        """After a row's end it stays at the last part, which is not fetched again."""
        at = jnp.minimum(firsts[row] + step * parts + part, lasts[row])
        return (table[0][row * (capacity // tokens) + at], 0) if table else (row, at)

    def kernel(refs: Refs) -> None:
        row = pl.program_id(0)
        step = pl.program_id(2)
        start = (refs.firsts[row] + step * parts) * tokens
        end = refs.ends[row]

        @pl.when(step == 0)
        def _() -> None:
            refs.peak[...] = jnp.full(refs.peak.shape, -jnp.inf, jnp.float32)
            refs.total[...], refs.sums[...] = jnp.zeros_like(refs.total), jnp.zeros_like(refs.sums)

        @pl.when(start < end)
        def _() -> None:
            is_own = refs.queries[:, 1:2] == refs.keys[1:2]
            behind = refs.queries[:, :1] - refs.keys[:1] + (end - queries - start)
            scores = []
            for part in range(parts):
                found = _with_keys(refs.q[...], refs, f"k{part}", kind) * scale
                found = softcap * jnp.tanh(found * (1 / softcap)) if softcap else found
                seen = is_own & (behind >= part * tokens) & (behind < part * tokens + reach)
                scores.append(jnp.where(seen, found, -jnp.inf))
            peak = jnp.maximum(refs.peak[...], reduce(jnp.maximum, scores).max(1, keepdims=True))
            shift = jnp.where(peak == -jnp.inf, 0.0, peak)
            fading = jnp.exp(refs.peak[...] - shift)
            weights = [jnp.exp(x - shift) for x in scores]
            refs.total[...] = fading * refs.total[...] + reduce(jnp.add, weights).sum(1, keepdims=True)
            sums = fading * refs.sums[...]
            for part, each in enumerate(weights):
                filled = jnp.minimum(end - start - part * tokens, tokens) * kv_heads
                sums += _with_values(each, refs, f"v{part}", kind, filled)
            refs.peak[...], refs.sums[...] = peak, sums

        @pl.when(step == pl.num_programs(2) - 1)
        def _() -> None:
            total = refs.total[...]
            refs.output[...] = (refs.sums[...] * jnp.where(total == 0, 0.0, 1 / total)).astype(q.dtype)

    def by_query(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, height, size), lambda row, block, *_: (row, block, 0))

    # The token and the key head of each query and of each key of a part.
    query = np.arange(rounded_up(count, height), dtype=np.int32)
    key = np.arange(tokens * kv_heads, dtype=np.int32)
    of_queries = jnp.asarray(np.stack([query // (kv_heads * group), query // group % kv_heads], 1))
    inputs = {
        "q": (padded(q.reshape(batch, count, width), height, 1), by_query(width)),
        "queries": (of_queries, pl.BlockSpec((height, 2), lambda row, block, *_: (block, 0))),
        "keys": (jnp.asarray(np.stack(divmod(key, kv_heads))), pl.BlockSpec((2, len(key)), lambda *_: (0, 0))),
    }
    for name, cache in (("k", k), ("v", v)):
        inputs |= _cache_inputs(name, cache, kind, len(key), parts, place)
    output = launch(
        kernel,
        "decode_attention",
        parallel=(batch, ceil_div(count, height)),
        in_order=((lasts - firsts).max() // parts + 1,),
        scalars=scalars,
        inputs=inputs,
        outputs={"output": (jax.ShapeDtypeStruct((batch, len(query), v_width), q.dtype), by_query(v_width))},
        scratch={"peak": (height, 1), "total": (height, 1), "sums": (height, v_width)},
        operations=2 * batch * count * kv_heads * reach * (width + v_width),
    )["output"]
    return output[:, :count].reshape(*q.shape[:4], v_width)


def _cache_inputs(name: str, cache: _Cache, kind: Format | None, rows: int, parts: int, place: Any) -> dict[str, Any]:
    def joined(x: Array) -> Array:
        return x.reshape(len(x), -1, x.shape[3])

    codes = joined(cache.codes if isinstance(cache, QuantizedArray) else cache)
    inputs = {}
    if kind and isinstance(cache, QuantizedArray):
        scales = kind.scale_rows(joined(block_scales(cache)), codes.shape[2])[:, 0]
    for part in range(parts):
        spec = pl.BlockSpec((None, rows, codes.shape[2]), lambda *at, part=part: (*place(part, *at), 0))
        inputs[f"{name}{part}"] = codes, spec
        if kind:
            shape = None, scales.shape[1], rows
            spec = pl.BlockSpec(shape, lambda *at, part=part: (place(part, *at)[0], 0, place(part, *at)[1]))
            inputs[f"{name}{part}_scales"] = scales, spec
    return inputs


def _with_keys(q: Array, refs: Refs, name: str, kind: Format | None) -> Array:
    codes = getattr(refs, name)[...]
    if kind is None:
        return dot(q, codes, (1, 1))
    scales: Array = getattr(refs, f"{name}_scales")[...]
    if kind.block is None:  # A key's one scale can wait until after the product.
        return dot(q, kind.of_bytes(codes).astype(q.dtype), (1, 1)) * scales
    return dot(q, kind.transposed(codes, scales, q.dtype)[: q.shape[1]])


def _with_values(weights: Array, refs: Refs, name: str, kind: Format | None, filled: Array) -> Array:
    """Entries after the first `filled` may hold anything, NaN too."""
    codes = getattr(refs, name)[...]
    dtype = refs.q.dtype
    if kind is None:
        values = jnp.where(iota(codes.shape, 0) < filled, codes.astype(jnp.float32), 0.0)
        return dot(weights.astype(dtype), values.astype(dtype))
    scales = getattr(refs, f"{name}_scales")[...]
    scales = jnp.where(iota(scales.shape, 1) < filled, scales, 0.0)
    if kind.block is None:
        return dot((weights * scales).astype(dtype), kind.of_bytes(codes).astype(dtype))
    return dot(weights.astype(dtype), kind.transposed(codes, scales, dtype)[: refs.sums.shape[1]], (1, 1))
