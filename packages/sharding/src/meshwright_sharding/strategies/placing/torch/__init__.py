"""Placement in PyTorch: parameters that tp or ep splits become DTensors, and layers compute on their local shards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from meshwright.modules.torch import assign, gathered, is_sharded, local, shard_index
from meshwright.modules.torch.stages import holders_by_path
from meshwright_sharding.placement import IN, OUT
from meshwright_sharding.specs import Axes, Spec, axes_in
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.placing.torch.sharded_state import SHARDED_STATE, ShardedState
from meshwright_sharding.trees.torch import distribute

# The attributes in which a layer has its numbers of features. nf and nx are those of transformers' Conv1D.
_FEATURE_ATTRIBUTES = {OUT: ("out_features", "nf"), IN: ("in_features", "nx")}


def check(job: Job) -> None:
    """PyTorch's parameters have no annotations that could be wrong."""


def place(job: Job) -> None:
    model = job.model
    run = job.torch_run
    _broadcast_from_rank_zero(job)
    _make_dtensors(job)
    state = ShardedState()
    SHARDED_STATE.set(model, state)
    model.register_forward_pre_hook(state.before_forward)
    model.register_load_state_dict_pre_hook(partial(_shard_state_dict, run.device))
    run.optimizer_hooks.models.add(model)


@torch.no_grad()
def _broadcast_from_rank_zero(job: Job) -> None:
    """Also moves to the device what will not be sharded."""
    model = job.model
    device = job.torch_run.device
    specs = job.specs
    for path, value in [*model.named_parameters(), *model.named_buffers()]:
        if value.is_meta:
            continue
        if value.numel():
            received = value.detach().to(device).contiguous()
            dist.broadcast(received, 0)
            if value.is_contiguous():
                value.copy_(received)
            else:  # FSDP2 takes only contiguous parameters, and an expanded buffer cannot be written to.
                assign(model, path, received)
        if not any(specs.get(path, ())):
            assign(model, path, value.detach().to(device))


def _make_dtensors(job: Job) -> None:
    """Shard the parameters that ep or tp splits. Tied ones stay tied."""
    replacements: dict[int, nn.Parameter] = {}
    for path, parameter in list(job.model.named_parameters(remove_duplicate=False)):
        spec = job.specs[path]
        axes = tuple(axis for axis in ("ep", "tp") if axis in axes_in(spec))
        if not axes:
            continue
        if id(parameter) not in replacements:
            dtensor = distribute(parameter, root_mesh(job, spec)[axes], spec)
            replacements[id(parameter)] = nn.Parameter(dtensor, parameter.requires_grad)
        owner, _, name = path.rpartition(".")
        setattr(job.model.get_submodule(owner), name, replacements[id(parameter)])


def _shard_state_dict(device: torch.device, model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Let `load_state_dict` take full tensors, and those of another mesh."""
    SHARDED_STATE.of(model).reshard()
    holders = holders_by_path(model)
    for path, target in model.named_parameters(remove_duplicate=False):
        key = prefix + path
        source = state.get(key)
        if isinstance(source, Tensor) and path in holders and not holders[path].is_here:
            state[key] = torch.empty(source.shape, dtype=source.dtype, device="meta")
            continue
        if not isinstance(source, Tensor) or source.shape != target.shape or _layout(source) == _layout(target):
            continue
        full = gathered(source.detach())
        state[key] = full
        if is_sharded(target):
            target_device = getattr(target, "offloaded_to", device) if target.is_meta else target.device
            state[key] = torch.empty_like(target.detach(), device=target_device)
            local(state[key]).copy_(full[shard_index(target)])


def _layout(value: Any) -> Any:
    return (value.device_mesh, value.placements) if is_sharded(value) else None


def root_mesh(job: Job, spec: Spec) -> DeviceMesh:
    """The mesh of which FSDP2's and tp's are slices, for a parameter of this spec. The replicas come first."""
    dimensions: dict[str, Axes] = {"replicas": (), "shards": (job.placement.storage_axis,)}
    if job.sizes["pp"] > 1:
        dimensions["pp"] = ("pp",)
    if "ep" in axes_in(spec):
        dimensions["ep"] = ("ep",)
    dimensions["tp"] = ("tp",)
    return job.torch_run.grid.device_mesh(dimensions)


@contextmanager
def substituted_parameters(
    module: nn.Module, substitute: Callable[[str, Any], Tensor], *, recurse: bool = True
) -> Iterator[None]:
    """Let the module see `substitute(path, parameter)` in the place of each parameter."""
    originals = []
    try:
        for path, parameter in list(module.named_parameters(recurse=recurse, remove_duplicate=False)):
            owner, _, name = path.rpartition(".")
            table = vars(module.get_submodule(owner))["_parameters"]
            originals.append((table, name, parameter))
            table[name] = substitute(path, parameter)
        yield
    finally:
        for table, name, parameter in originals:
            table[name] = parameter


@contextmanager
def local_features(layer: nn.Module, tp_dim: int, features: int) -> Iterator[None]:
    """Tell a layer, and those that it wraps, how many features its shard has along that dimension."""
    originals = [
        (vars(module), name, vars(module)[name])
        for module in layer.modules()
        for name in _FEATURE_ATTRIBUTES[tp_dim]
        if name in vars(module)
    ]
    for attributes, name, _ in originals:
        attributes[name] = features
    try:
        yield
    finally:
        for attributes, name, original in originals:
            attributes[name] = original
