"""Decode attention over a KV cache, for both frameworks. Each key head is read once, for all of its query heads.

Pages and their slots stay two axes, so that XLA can keep a cache sharded along its slots, and sum only the results.
"""

import math

from meshwright import QuantizedArray, namespace
from meshwright.arrays import Array, widen

# A window that no sequence fills, and that fits in an int32.
_NO_WINDOW = 2**30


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
    used: int | None = None,
) -> Array:
    """Slots from `used` on are not read."""
    xp = namespace(q)
    batch, queries, kv_heads, group, head_dim = q.shape
    page_size = k.shape[1]
    if pages is not None:
        used_pages = None if used is None else -(-used // page_size)
        pages = xp.clip(pages[:, :used_pages], 0, k.shape[0] - 1)

    def read(cache: Array | QuantizedArray) -> Array:
        """Dense, as (batch, kv_heads, pages, slots, head_dim)."""
        if isinstance(cache, QuantizedArray):
            dense = cache.quantizer.dequantize(read(cache.codes), read(cache.block_scales()), cache.in_features)
            return xp.astype(dense, q.dtype, copy=False)
        cache = cache[:, None, :used] if pages is None else cache[pages]
        return xp.permute_dims(cache, (0, 3, 1, 2, 4))

    keys = widen(read(k))
    values = widen(read(v))
    page, slot, query = (xp.arange(n, device=xp.device_of(q)) for n in (*keys.shape[2:4], queries))
    key_positions = page[:, None, None] * page_size + slot
    ends = xp.reshape(lengths, (batch, 1, 1, 1, 1))
    distance = ends - queries + xp.repeat(query, group)[:, None] - key_positions

    grouped_q = xp.permute_dims(widen(q), (0, 2, 1, 3, 4))
    grouped_q = xp.reshape(grouped_q, (batch, kv_heads, 1, queries * group, head_dim))
    scores = (grouped_q @ xp.matrix_transpose(keys)) * scale
    if softcap is not None:
        scores = softcap * xp.tanh(scores / softcap)
    reach = min(window or _NO_WINDOW, _NO_WINDOW)
    scores = xp.where((distance >= 0) & (distance < reach), scores, -math.inf)

    peak = xp.max(scores, axis=(2, 4), keepdims=True)
    shift = xp.where(peak == -math.inf, 0.0, peak)
    weights = xp.exp(scores - shift)
    total = xp.sum(weights, axis=(2, 4))[..., None]
    if sinks is not None:  # If this overflows, the output is 0, as it should be.
        total = total + xp.exp(xp.tile(sinks, (1, queries))[..., None] - shift[:, :, 0])
    values = xp.where(xp.matrix_transpose(key_positions < ends), values, 0.0)  # An empty slot may hold NaN.
    output = xp.sum(weights @ values, axis=2)
    output = output / xp.where(total == 0, 1.0, total)
    output = xp.reshape(output, (batch, kv_heads, queries, group, v.shape[3]))
    output = xp.permute_dims(output, (0, 2, 1, 3, 4))
    return xp.stop_gradient(xp.astype(output, q.dtype))
