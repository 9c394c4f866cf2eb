"""Tensor parallelism in PyTorch. Parameters are DTensors, and activations plain tensors, which any kernel takes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from meshwright.modules import output_head
from meshwright.modules.torch import is_sharded, local, wrap_forward
from meshwright_sharding.collectives.torch import TorchGroup
from meshwright_sharding.placement import IN, OUT, Placed
from meshwright_sharding.specs import axes_in
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.placing.torch import narrowed, substituted
from meshwright_sharding.strategies.tensor import join_vocabulary


def apply(job: Job) -> None:
    model = job.model
    group = job.run.tp
    layers = job.placement.layers
    region = _Region(group)
    wrappers = dict[nn.Module, Any]()
    readers = dict[nn.Module, list[nn.Module]]()
    head = output_head(model)
    for weight in job.inventory.weights:
        module = model.get_submodule(weight.path if weight.is_linear else weight.path.rpartition(".")[0])
        if weight.is_linear:
            placed = layers[weight.path]
            if placed.cut == OUT and not (placed.split_out or weight.grouped or module is head) and weight.path:
                readers.setdefault(model.get_submodule(weight.path.rpartition(".")[0]), []).append(module)
            if not weight.grouped and (placed.cut is not None or placed.split_in or placed.split_out):
                wrappers[module] = partial(_linear, region, placed, weight.shape)
        elif "tp" in axes_in(spec := job.specs[weight.path]):
            by_id = "tp" in spec[0] and isinstance(module, nn.Embedding) and module.max_norm is None
            wrappers[module] = partial(_embedding if by_id else _whole, group)
    job.run.split_heads |= {heads // group.size for heads, _ in job.facts.attentions}
    for path in job.inventory.between:
        parent = path[: path.rfind(".") + 1]
        if any(placed.split_out for name, placed in layers.items() if name.startswith(parent)):
            wrappers[model.get_submodule(path)] = partial(_between, group)
    _share_generators(group, job.run.device)
    for module, wrapper in wrappers.items():
        # A head that the fused loss skips must skip this too, while an op that replaces a norm runs inside it.
        wrap_forward(module, wrapper, innermost=wrapper.func is _linear)
    for reader, children in readers.items():
        for module in (module for child in children for module in child.modules()):
            vars(module)["_parameters"] = _Gathering(vars(module)["_parameters"])
        wrap_forward(reader, partial(_reading, group, children))
    model.register_forward_hook(region.forget)


def _share_generators(group: TorchGroup, device: torch.device) -> None:
    """Activations that all of tp compute must have the same dropout, however the processes were seeded."""
    for owner in dict.fromkeys([torch, torch if device.type == "cpu" else torch.get_device_module(device)]):
        state = owner.get_rng_state().to(device)
        dist.broadcast(state, group=group.process_group, group_src=0)
        owner.set_rng_state(state.cpu())


def own_part(group: TorchGroup, parameter: Tensor) -> Tensor:
    """What a layer that tp cuts computes with. A parameter that is whole there gets only a part of its gradient."""
    is_cut = is_sharded(parameter) and "tp" in parameter.device_mesh.mesh_dim_names  # type: ignore[attr-defined]
    return local(parameter) if is_cut else group.enter(local(parameter))


@dataclass
class _Region:
    """Layers that share an input, as q, k and v do, also share the sum of its gradient."""

    group: TorchGroup
    last: list[Any] = field(default_factory=list)

    def enter(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if x.grad_fn is None:  # A parameter, which may change between calls.
            return self.group.enter(x)
        if not (self.last and self.last[0] is x and self.last[1] is x.grad_fn):
            self.last = [x, x.grad_fn, self.group.enter(x)]
        entered: Tensor = self.last[2]
        return entered

    def forget(self, *unused: Any) -> None:
        self.last = []

    def __deepcopy__(self, memo: Any) -> "_Region":
        return _Region(self.group)


def _linear(
    region: _Region,
    placed: Placed,
    shape: tuple[int, ...],
    layer: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    (x,) = (*args, *kwargs.values())
    group = region.group
    if placed.split_in != (placed.cut == IN):
        x = group.gather(x, -1, shape[IN]) if placed.split_in else group.scatter(x, -1)

    def part(path: str, parameter: Tensor) -> Tensor:
        # Partial results are summed, so only one process adds the bias.
        adds_nothing = placed.cut == IN and path.endswith("bias") and group.rank > 0
        return own_part(group, parameter) * 0 if adds_nothing else own_part(group, parameter)

    if placed.cut is None:
        y = forward(x)
    else:
        own = group.part(shape[placed.cut])
        with substituted(layer, part), narrowed(layer, placed.cut, own.stop - own.start):
            y = forward(region.enter(x)) if placed.cut == OUT else group.leave(forward(x))
    if placed.split_out != (placed.cut == OUT):
        y = group.scatter(y, -1) if placed.split_out else group.gather(y, -1, shape[OUT])
    if placed.cut != OUT:
        region.forget()
    return y


def _embedding(
    group: TorchGroup, table: nn.Embedding, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Each process looks up the ids that it has, and gives zeros for the others."""
    given = (*args, *kwargs.values())
    if len(given) != 1 or not (type(table).forward is nn.Embedding.forward or hasattr(table, "embed_scale")):
        return _whole(group, table, forward, *args, **kwargs)
    ids = given[0]
    part = group.part(table.num_embeddings)
    padding = table.padding_idx
    # An id outside the whole table goes to the first or last process, which fails as one device would.
    mine = ((ids >= part.start) | (group.rank == 0)) & ((ids < part.stop) | (part.stop == table.num_embeddings))
    table.padding_idx = padding - part.start if padding is not None and part.start <= padding < part.stop else None
    try:
        with substituted(table, lambda _, parameter: own_part(group, parameter)):
            rows = forward(torch.where(mine, ids - part.start, 0))
    finally:
        table.padding_idx = padding
    return group.leave(rows * mine.unsqueeze(-1))


def _whole(group: TorchGroup, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """tp only stores this module's parameters, and gathers them for use."""
    with substituted(module, lambda _, parameter: _gathered(group, parameter), recurse=False):
        return forward(*args, **kwargs)


def _gathered(group: TorchGroup, parameter: Any) -> Any:
    if not is_sharded(parameter):
        return parameter
    axis = parameter.placements[-1].dim
    return group.gather(parameter.to_local(), axis, parameter.shape[axis])


class _Gathering(dict[str, Any]):
    """A module's parameters. While it has a group, each is gathered if it is read as an attribute."""

    group: TorchGroup | None = None

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        return parameter if self.group is None else _gathered(self.group, parameter)


def _reading(
    group: TorchGroup,
    layers: list[nn.Module],
    parent: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A parent may read a layer's weight and never call it, as Mamba's mixer does."""
    tables = [vars(module)["_parameters"] for layer in layers for module in layer.modules()]
    for table in tables:
        table.group = group
    try:
        return forward(*args, **kwargs)
    finally:
        for table in tables:
            table.group = None


def _between(group: TorchGroup, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with substituted(module, lambda _, parameter: group.enter(parameter)):
        return forward(*args, **kwargs)


def linear_cross_entropy(
    group: TorchGroup, on_shard: Callable[..., Any], x: Tensor, weight: Any, targets: Tensor, bias: Any, **options: Any
) -> Any:
    """With the vocabulary split, only two numbers for each token travel, and never the logits."""
    if not (is_sharded(weight) and weight.placements[-1].is_shard(0)):
        return on_shard(x, _gathered(group, weight), targets, _gathered(group, bias), **options)
    part = group.part(weight.shape[0])
    if bias is not None:
        bias = bias.to_local() if is_sharded(bias) else group.enter(bias)[part]
    both = torch.stack(on_shard(group.enter(x), weight.to_local(), targets - part.start, bias, **options))
    return join_vocabulary(*group.gather(both[None], 0, group.size).unbind(1))
