"""A decoding step is bound by the number of its operations, so the usual one is a single fused attention."""

from typing import Any

import torch
from torch import Tensor

from meshwright.arrays.torch import is_concrete
from meshwright_layers.kernels import decode_attention as general


@torch.no_grad()
def decode_attention(q: Tensor, k: Any, v: Any, lengths: Tensor, pages: Tensor | None, **rule: Any) -> Any:
    if not (q.is_cpu and len(q) and is_concrete(q)):  # Elsewhere, to read the lengths is to wait.
        return general.decode_attention(q, k, v, lengths, pages, **rule)
    sizes = lengths.tolist()
    least = min(sizes)
    used = max(1, *sizes)
    is_usual = isinstance(k, Tensor) and pages is None and q.shape[1] == 1 and rule["softcap"] is None
    if not is_usual or least < 1 or used > min(k.shape[1], rule["window"] or used):
        return general.decode_attention(q, k, v, lengths, pages, used=used, **rule)
    k = k[:, :used].transpose(1, 2)
    v = v[:, :used].transpose(1, 2)
    seen = None
    if least < used:
        seen = (torch.arange(used) < lengths[:, None])[:, None, None]
        k, v = (torch.where(seen.mT, x, 0) for x in (k, v))
    return torch.nn.functional.scaled_dot_product_attention(q[:, 0], k, v, seen, scale=rule["scale"])[:, None]
