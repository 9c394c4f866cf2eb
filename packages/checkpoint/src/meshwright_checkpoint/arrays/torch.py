"""The backend for PyTorch's tensors and DTensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.arrays import dtype_name
from meshwright.modules.torch import from_numpy, is_sharded, local, shard_index, to_numpy
from meshwright.state_map import Index
from meshwright_checkpoint.arrays import Shard

_CPU = torch.device("cpu")


def describe(x: Any) -> tuple[tuple[int, ...], str]:
    if torch.nn.parameter.is_lazy(x):
        raise UsageError("it is lazy, and has no shape yet. Call the model once first")
    if x.is_meta:
        raise UsageError("it is a meta tensor. Give the model memory with to_empty")
    if x.layout != torch.strided or x.is_nested or _is_partial_sum(x):
        raise UsageError("it is sparse, nested or a partial sum. Make it dense")
    return tuple(x.shape), dtype_name(x)


def kind(x: Tensor) -> str:
    return "torch"


@torch.no_grad()
def shards(x: Any, first_rank: int = 0) -> list[Shard]:
    if not is_sharded(x):
        return [Shard(shard_index(x), x.detach())]
    mesh = x.device_mesh
    position = 0
    count = 1
    for axis, placement in enumerate(x.placements):
        if placement.is_replicate():
            position = position * mesh.size(axis) + mesh.get_coordinate()[axis]
            count *= mesh.size(axis)
    # A submesh has parallel ones, which hold the same tensor. Only the one with the first rank writes it.
    replica = (position, count) if first_rank in mesh.mesh else (-1, 1)
    return [Shard(shard_index(x), local(x).detach(), replica)]


def local_boxes(x: Tensor) -> list[Index]:
    return [shard_index(x)]


def stream_for(data: Tensor, *, bypass_queue: bool) -> AbstractContextManager[Any]:
    """A context for this thread's stream on the tensor's device, or with `bypass_queue` for a new stream."""
    if data.is_cpu or data.is_meta:
        return nullcontext()
    device_module = torch.get_device_module(data.device)
    if not hasattr(device_module, "current_stream"):
        return nullcontext()
    stream = device_module.Stream(data.device) if bypass_queue else device_module.current_stream(data.device)
    context: AbstractContextManager[Any] = device_module.stream(stream)
    return context


def fetcher(data: Tensor, *, bypass_queue: bool = False) -> Callable[[], Any]:
    stream = stream_for(data, bypass_queue=bypass_queue)

    def fetch() -> Any:
        with stream:
            return to_numpy(data.resolve_conj().resolve_neg())

    return fetch


def on_host(data: Tensor) -> bool:
    return data.is_cpu


@torch.no_grad()
def writable_view(x: Tensor) -> Any:
    shard = local(x)
    if type(shard.data) is not Tensor or not shard.is_cpu or shard.is_conj() or shard.is_neg():
        return None
    return to_numpy(shard.detach())


@torch.no_grad()
def fill(x: Tensor, values: list[Any]) -> Tensor:
    local(x).copy_(from_numpy(values[0], _CPU))
    return x


def create(value: Any, kind: str) -> Tensor:
    return from_numpy(value, _CPU)


def detached(x: Tensor) -> Tensor:
    return x.detach().clone()


def version(x: Tensor) -> int | None:
    return None if x.is_inference() else x._version


def _is_partial_sum(x: Any) -> bool:
    return is_sharded(x) and any(placement.is_partial() for placement in x.placements)
