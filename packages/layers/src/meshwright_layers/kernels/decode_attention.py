"""Attention over a cache, for both frameworks. Each key head is read once, for all of its query heads.

Pages and their slots stay two axes, so that XLA can keep a cache split along its slots, and sum only the results.
"""

import math

from meshwright import QuantizedArray, namespace
from meshwright.arrays import Array, widen


def decode_attention(
    q: Array,
    k: Array | QuantizedArray,
    v: Array | QuantizedArray,
    lengths: Array,
    pages: Array | None,
    *,
    window: int | None,
    softcap: float | None,
    scale: float,
    used: int | None = None,
) -> Array:
    """Slots from `used` on are not read."""
    xp = namespace(q)
    batch, queries, kv_heads, group, width = q.shape
    size = k.shape[1]
    if pages is not None:
        pages = xp.clip(pages[:, : used and -(-used // size)], 0, k.shape[0] - 1)

    def rows(cache: Array | QuantizedArray) -> Array:
        """(batch, kv_heads, pages, slots, head_dim)."""
        if isinstance(cache, QuantizedArray):
            dense = cache.quantizer.dequantize(rows(cache.codes), rows(cache.block_scales()), cache.in_features)
            return xp.astype(dense, q.dtype, copy=False)
        return xp.permute_dims(cache[:, None, :used] if pages is None else cache[pages], (0, 3, 1, 2, 4))

    keys = widen(rows(k))
    values = widen(rows(v))
    page, slot, query = (xp.arange(n, device=xp.device_of(q)) for n in (*keys.shape[2:4], queries))
    places = page[:, None, None] * size + slot
    ends = xp.reshape(lengths, (batch, 1, 1, 1, 1))
    ahead = ends - queries + xp.repeat(query, group)[:, None] - places
    stacked = xp.reshape(xp.permute_dims(widen(q), (0, 2, 1, 3, 4)), (batch, kv_heads, 1, queries * group, width))
    scores = (stacked @ xp.matrix_transpose(keys)) * scale
    if softcap is not None:
        scores = softcap * xp.tanh(scores / softcap)
    scores = xp.where((ahead >= 0) & (ahead < min(window or 2**30, 2**30)), scores, -math.inf)
    peak = xp.max(scores, axis=(2, 4), keepdims=True)
    weights = xp.exp(scores - xp.where(peak == -math.inf, 0.0, peak))
    total = xp.sum(weights, axis=(2, 4))[..., None]
    mixed = xp.sum(weights @ xp.where(xp.matrix_transpose(places < ends), values, 0.0), axis=2)
    mixed = xp.reshape(mixed / xp.where(total == 0, 1.0, total), (batch, kv_heads, queries, group, v.shape[3]))
    return xp.stop_gradient(xp.astype(xp.permute_dims(mixed, (0, 2, 1, 3, 4)), q.dtype))
