"""Parameters that tp or ep splits become DTensors, and layers compute on their local parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from meshwright.modules.torch import assign, gathered, is_sharded, local, share
from meshwright_sharding.specs import Spec, axes_in
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.placing.torch.stepping import Spread
from meshwright_sharding.trees.torch import distribute


def place(job: Job) -> None:
    model = job.model
    device = job.run.device
    specs = job.specs
    replaced: dict[int, nn.Parameter] = {}
    with torch.no_grad():
        for path, value in [*model.named_parameters(), *model.named_buffers()]:
            if not value.is_meta and value.numel():
                dist.broadcast(copy := value.detach().to(device).contiguous(), 0)
                # FSDP2 takes only contiguous parameters, and an expanded buffer cannot be written to.
                value.copy_(copy) if value.is_contiguous() else assign(model, path, copy)
            if not value.is_meta and not any(specs.get(path, ())):
                assign(model, path, value.detach().to(device))
    for path, parameter in list(model.named_parameters(remove_duplicate=False)):
        if axes := tuple(axis for axis in ("ep", "tp") if axis in axes_in(specs[path])):
            if id(parameter) not in replaced:
                part = distribute(parameter, root_mesh(job, specs[path])[axes], specs[path])
                replaced[id(parameter)] = nn.Parameter(part, parameter.requires_grad)
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, replaced[id(parameter)])
    model.meshwright_spread = Spread()
    model.register_forward_pre_hook(model.meshwright_spread.before_forward)
    model.register_load_state_dict_pre_hook(partial(_take_shares, device))
    job.run.stepping.models.add(model)


def _take_shares(device: torch.device, model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Let `load_state_dict` take whole tensors, and those of another mesh."""
    for reshard in model.meshwright_spread.reshards:  # type: ignore[union-attr]
        reshard()
    for path, target in model.named_parameters(remove_duplicate=False):
        given = state.get(prefix + path)
        if not isinstance(given, Tensor) or given.shape != target.shape or _layout(given) == _layout(target):
            continue
        state[prefix + path] = whole = gathered(given.detach())
        if is_sharded(target):
            place = getattr(target, "offloaded_to", device) if target.is_meta else target.device
            state[prefix + path] = part = torch.empty_like(target.detach(), device=place)
            local(part).copy_(whole[share(target)])


def _layout(value: Any) -> Any:
    return (value.device_mesh, value.placements) if is_sharded(value) else None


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


@contextmanager
def narrowed(layer: nn.Module, cut: int, features: int) -> Iterator[None]:
    """Tell a layer, and those that it wraps, how many features its part has. nf and nx are of transformers' Conv1D."""
    names = (("out_features", "nf"), ("in_features", "nx"))[cut]
    former = [
        (vars(module), name, vars(module)[name]) for module in layer.modules() for name in names if name in vars(module)
    ]
    for attributes, name, _ in former:
        attributes[name] = features
    try:
        yield
    finally:
        for attributes, name, whole in former:
            attributes[name] = whole
