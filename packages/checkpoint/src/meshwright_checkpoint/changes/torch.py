"""Samples, which are cheap enough for every step, and digests, which are for a save."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from meshwright.modules.torch import local, to_numpy
from meshwright_checkpoint.arrays import as_bytes
from meshwright_checkpoint.arrays.torch import stream_for

# The most elements: of a tensor that is sampled whole, and that a device sums at once.
_FEW = 2**10
_AT_ONCE = 2**24
_WORDS = {1: torch.uint8, 2: torch.int16}


def sample(tensors: Sequence[Tensor]) -> Callable[[bool], bool]:
    """Copy a few elements of each on its device. The result says whether they are still the same."""
    copies = _samples(tensors)

    def is_unchanged(aside: bool) -> bool:
        if not copies:
            return True
        on_device = min(copies.values(), key=lambda x: x.is_cpu)
        with stream_for(on_device, aside=aside):
            now = _samples(tensors)
            return now.keys() == copies.keys() and all(_hash(now[key]) == _hash(copies[key]) for key in now)

    return is_unchanged


@torch.no_grad()
def digests(tensors: dict[str, Tensor], aside: bool) -> dict[str, int]:
    """Of all the elements that this process holds. They are comparable only within it."""
    found = {}
    for name, tensor in tensors.items():
        part = local(tensor)
        with stream_for(part, aside=aside):
            found[name] = _hash(part if part.is_cpu else _sums(part)) if _has_values(part) else 0
    return found


@torch.no_grad()
def _samples(tensors: Sequence[Tensor]) -> dict[Any, Tensor]:
    """One for each device and dtype, since a copy for each tensor would take far longer."""
    groups = defaultdict(list)
    for part in filter(_has_values, map(local, tensors)):
        groups[part.device, part.dtype].append(_diagonal(part))
    return {key: torch.cat(parts) for key, parts in groups.items()}


def _diagonal(x: Tensor) -> Tensor:
    """An element of every row, each in another column, since an update may reach only some rows."""
    count = x.numel()
    step = 1 if count <= _FEW or x.ndim < 2 else max(1, x.shape[-1] - 1)
    if x.is_contiguous():
        return x.as_strided((-(-count // step),), (step,))
    return x[..., x.shape[-1] // 2].flatten()


def _sums(x: Tensor) -> Tensor:
    """The sums of the bits along rows and along columns, which spares a device the copy of all to the host."""
    rows = x.reshape(-1, x.shape[-1] if x.ndim else 1).contiguous()
    words = rows.view(_WORDS.get(x.itemsize, torch.int32))
    chunks = words.split(max(1, _AT_ONCE // words.shape[1]))
    return torch.cat([chunk.sum(axis) for chunk in chunks for axis in (0, 1)])


def _has_values(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter)
    return is_plain and not x.is_meta and x.layout == torch.strided and x.numel() > 0


def _hash(x: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(as_bytes(to_numpy(x)))
