"""Decode attention. A step is bound by the number of its operations, so the usual one is a single fused SDPA."""

from typing import Any

import torch
from torch import Tensor

from meshwright.arrays.torch import is_concrete
from meshwright_layers.kernels import decode_attention as general


@torch.no_grad()
def decode_attention(
    q: Tensor, k: Any, v: Any, lengths: Tensor, pages: Tensor | None, sinks: Tensor | None = None, **arguments: Any
) -> Any:
    if not (q.is_cpu and len(q) and is_concrete(q)):  # Elsewhere, to read the lengths is to wait.
        return general.decode_attention(q, k, v, lengths, pages, sinks, **arguments)
    host_lengths = lengths.tolist()
    shortest = min(host_lengths)
    used = max(1, *host_lengths)
    is_plain_step = isinstance(k, Tensor) and pages is None and q.shape[1] == 1 and arguments["softcap"] is None
    sees_all_slots = used <= min(k.shape[1], arguments["window"] or used)
    if not (is_plain_step and sees_all_slots and shortest >= 1 and sinks is None):
        return general.decode_attention(q, k, v, lengths, pages, sinks, used=used, **arguments)
    k = k[:, :used].transpose(1, 2)
    v = v[:, :used].transpose(1, 2)
    mask = None
    if shortest < used:
        mask = (torch.arange(used) < lengths[:, None])[:, None, None]
        k, v = (torch.where(mask.mT, x, 0) for x in (k, v))
    output = torch.nn.functional.scaled_dot_product_attention(q[:, 0], k, v, mask, scale=arguments["scale"])
    return output[:, None]
