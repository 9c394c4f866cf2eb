"""Parameters that tp or ep splits become DTensors, and layers compute on their local parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from meshwright.modules.torch import assign
from meshwright_sharding.specs import Spec, axes_in
from meshwright_sharding.strategies import Job
from meshwright_sharding.trees.torch import distribute


def place(job: Job) -> None:
    model, device, specs = job.model, job.run.device, job.specs
    replaced: dict[int, nn.Parameter] = {}
    with torch.no_grad():
        for path, value in [*model.named_parameters(), *model.named_buffers()]:
            if not value.is_meta and value.numel():
                dist.broadcast(copy := value.detach().to(device).contiguous(), 0)
                value.copy_(copy)
            if not value.is_meta and not any(specs.get(path, ())):
                assign(model, path, value.detach().to(device))
    for path, parameter in list(model.named_parameters(remove_duplicate=False)):
        if axes := tuple(axis for axis in ("ep", "tp") if axis in axes_in(specs[path])):
            if id(parameter) not in replaced:
                part = distribute(parameter, root_mesh(job, specs[path])[axes], specs[path])
                replaced[id(parameter)] = nn.Parameter(part, parameter.requires_grad)
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, replaced[id(parameter)])
    model.meshwright_deferrals = []


def root_mesh(job: Job, spec: Spec) -> DeviceMesh:
    """The mesh of which FSDP2's and tp's are slices. Its first dimension is of the replicas."""
    split = {"ep": ("ep",)} if "ep" in axes_in(spec) else {}
    mesh: DeviceMesh = job.run.grid.device_mesh(
        {"replicas": (), "shards": (job.placement.storage,), **split, "tp": ("tp",)}
    )
    return mesh


@contextmanager
def substituted(module: nn.Module, change: Callable[[str, Any], Tensor], *, recurse: bool = True) -> Iterator[None]:
    """Let the module see `change(path, parameter)` in the place of each parameter."""
    former = []
    try:
        for path, parameter in list(module.named_parameters(recurse=recurse, remove_duplicate=False)):
            owner, _, name = path.rpartition(".")
            former.append((table := vars(module.get_submodule(owner))["_parameters"], name, parameter))
            table[name] = change(path, parameter)
        yield
    finally:
        for table, name, parameter in former:
            table[name] = parameter


def narrow_features(layer: nn.Module, cut: int, features: int) -> None:
    """Tell a layer, and those that it wraps, how many features its part has. nf is transformers' Conv1D's."""
    for module in layer.modules():
        for name in (("out_features", "nf"), ("in_features", "nx"))[cut]:
            if name in vars(module):
                setattr(module, name, features)
