"""Samples of tensors, which are cheap enough for every step, and digests, which are for a save."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from meshwright.files.host_arrays import disk_of, release_pages
from meshwright.modules.torch import local, to_numpy
from meshwright_checkpoint.arrays import as_bytes
from meshwright_checkpoint.arrays.torch import stream_for

# A tensor of up to this many elements is sampled whole.
_MAX_UNSAMPLED_ELEMENTS = 2**10
# The most elements that a device sums at once.
_CHUNK_ELEMENTS = 2**24
_INTEGER_DTYPE_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16}


def sample(tensors: Sequence[Tensor]) -> Callable[[bool], bool]:
    """Copy a few elements of each tensor on its device. Return a function that tells whether they are unchanged."""
    before = _samples(tensors)

    def is_unchanged(bypass_queue: bool) -> bool:
        if not before:
            return True
        on_device = min(before.values(), key=lambda x: x.is_cpu)
        with stream_for(on_device, bypass_queue=bypass_queue):
            now = _samples(tensors)
            return now.keys() == before.keys() and all(_hash(now[key]) == _hash(before[key]) for key in now)

    return is_unchanged


@torch.no_grad()
def digests(tensors: dict[str, Tensor], bypass_queue: bool) -> dict[str, int]:
    """Hash all the elements of each tensor that this process holds. The results are comparable only within it."""
    by_name = {}
    for name, tensor in tensors.items():
        shard = local(tensor)
        with stream_for(shard, bypass_queue=bypass_queue):
            by_name[name] = _digest(shard)
        release_pages()
    return by_name


def _digest(shard: Tensor) -> int:
    if not _has_values(shard):
        return 0
    return _hash(shard if shard.is_cpu else _sums(shard))


@torch.no_grad()
def _samples(tensors: Sequence[Tensor]) -> dict[Any, Tensor]:
    """One concatenated sample for each device and dtype, since a copy for each tensor would take far longer."""
    groups = defaultdict(list)
    for shard in map(local, tensors):
        if _has_values(shard) and disk_of(shard.data_ptr()) is None:  # A sample would read every page of a file.
            groups[shard.device, shard.dtype].append(_diagonal(shard))
    return {key: torch.cat(diagonals) for key, diagonals in groups.items()}


def _diagonal(x: Tensor) -> Tensor:
    """An element of every row, each in another column, since an update may reach only some rows."""
    if not x.is_contiguous():
        return x[..., x.shape[-1] // 2].flatten()
    count = x.numel()
    stride = 1 if count <= _MAX_UNSAMPLED_ELEMENTS or x.ndim < 2 else max(1, x.shape[-1] - 1)
    length = -(-count // stride)
    return x.as_strided((length,), (stride,))


def _sums(x: Tensor) -> Tensor:
    """Sum the bits along rows and along columns, so that the whole tensor need not be copied to the host."""
    rows = x.reshape(-1, x.shape[-1] if x.ndim else 1).contiguous()
    words = rows.view(_INTEGER_DTYPE_BY_ITEMSIZE.get(x.itemsize, torch.int32))
    chunks = words.split(max(1, _CHUNK_ELEMENTS // words.shape[1]))
    return torch.cat([chunk.sum(axis) for chunk in chunks for axis in (0, 1)])


def _has_values(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter)
    return is_plain and not x.is_meta and x.layout == torch.strided and x.numel() > 0


def _hash(x: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(as_bytes(to_numpy(x)))
