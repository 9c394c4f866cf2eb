"""Tensors and DTensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.arrays import dtype_name
from meshwright.modules.torch import from_numpy, is_sharded, local, share, to_numpy
from meshwright.state_map import Index
from meshwright_checkpoint.arrays import Shard

_CPU = torch.device("cpu")


def describe(x: Any) -> tuple[tuple[int, ...], str]:
    if torch.nn.parameter.is_lazy(x):
        raise UsageError("it is lazy, and has no shape yet. Call the model once first")
    if x.is_meta:
        raise UsageError("it is a meta tensor. Give the model memory with to_empty")
    if x.layout != torch.strided or x.is_nested or (is_sharded(x) and any(p.is_partial() for p in x.placements)):
        raise UsageError("it is sparse, nested or a partial sum. Make it dense")
    return tuple(x.shape), dtype_name(x)


def kind(x: Tensor) -> str:
    return "torch"


@torch.no_grad()
def shards(x: Any) -> list[Shard]:
    if not is_sharded(x):
        return [Shard(share(x), x.detach())]
    mesh = x.device_mesh
    position = 0
    count = 1
    for axis, placement in enumerate(x.placements):
        if placement.is_replicate():
            position = position * mesh.size(axis) + mesh.get_coordinate()[axis]
            count = count * mesh.size(axis)
    # A mesh of only some processes has twins, which hold the same tensor. Rank 0's writes it.
    return [Shard(share(x), local(x).detach(), (position, count) if 0 in mesh.mesh else (-1, 1))]


def boxes(x: Tensor) -> list[Index]:
    return [share(x)]


def stream_for(data: Tensor, *, aside: bool) -> AbstractContextManager[Any]:
    """This thread's queue on the tensor's device, or with `aside` a new one."""
    if data.is_cpu or data.is_meta or not hasattr(runtime := torch.get_device_module(data.device), "current_stream"):
        return nullcontext()
    stream = runtime.Stream(data.device) if aside else runtime.current_stream(data.device)
    context: AbstractContextManager[Any] = runtime.stream(stream)
    return context


def fetcher(data: Tensor, *, aside: bool = False) -> Callable[[], Any]:
    stream = stream_for(data, aside=aside)

    def fetch() -> Any:
        with stream:
            return to_numpy(data.resolve_conj().resolve_neg())

    return fetch


def on_host(data: Tensor) -> bool:
    return data.is_cpu


@torch.no_grad()
def memory(x: Tensor) -> Any:
    part = local(x)
    return (
        to_numpy(part) if type(part.data) is Tensor and part.is_cpu and not (part.is_conj() or part.is_neg()) else None
    )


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
