"""Writes to a cache, in place."""

from typing import Any

import torch
from torch import Tensor

from meshwright import ops
from meshwright.runtime.run import active
from meshwright_layers.nn.attention_op import Attending
from meshwright_layers.nn.caches import KVCache


def put(whole: Tensor, layer: int, page: Tensor, slot: Tensor, is_written: Tensor, x: Tensor) -> Tensor:
    # As bytes where they are FP8, which few operations take.
    target, x = (y.view(torch.uint8) if y.itemsize == 1 else y for y in (whole[layer], x))
    if x.shape[1] == 1:  # No two rows share a slot, so each can write, and the host need not wait to know which do.
        target[page, slot] = torch.where(is_written[..., None, None], x, target[page, slot])
    else:
        target[page[is_written], slot[is_written]] = x[is_written]
    return whole


def put_row(lengths: Tensor, layer: int, row: Tensor) -> Tensor:
    return lengths.select_scatter(row, 0, layer)


def is_plain(cache: KVCache) -> bool:
    """Whether a row's token t lies, as it is, in slot t of this process."""
    is_whole = active.run is None or active.run.cache_shards()[0] == 1
    return is_whole and cache.pages is None and cache.ring is None and isinstance(cache.keys, Tensor)


def take_step(
    cache: Any,
    how: Attending,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Tensor,
    slots: Tensor,
    lengths: Tensor,
    **rule: Any,
) -> Tensor:
    """`attend`, for a plain cache with room for one token in each row. The caller keeps the lengths, for all layers."""
    dtype = v.dtype
    keys = cache.keys[0]
    values = cache.values[0]
    rule["window"] = cache.window(rule["window"])
    if not q.dtype == k.dtype == dtype == keys.dtype:
        q, k, v = how.cast(q, k, v)
    keys[rows, slots], values[rows, slots] = k[:, 0].detach(), v[:, 0].detach()
    output: Tensor = ops.decode_attention(q, keys, values, lengths, implementation=how.decode, **rule)
    return output.to(dtype)
