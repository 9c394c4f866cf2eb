"""Tensor parallelism in PyTorch. Parameters are DTensors, and activations plain tensors, which any kernel takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from meshwright.modules import output_head
from meshwright.modules.torch import is_sharded, local, wrap_forward
from meshwright_sharding.collectives.torch import TorchGroup
from meshwright_sharding.placement import IN, OUT, PlacedWeight
from meshwright_sharding.specs import axes_in
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.placing.torch import local_features, substituted_parameters
from meshwright_sharding.strategies.tensor import merge_vocabulary_shards


def apply(job: Job) -> None:
    run = job.torch_run
    group = run.tp_group
    shared_input = _SharedInput(group)
    wrappers = _wrappers(job, shared_input)
    gathering_parents = _parents_of_gathered_layers(job)
    run.split_head_counts |= {heads // group.size for heads, _ in job.dims.head_counts}
    _share_rng_state(group, run.device)
    for module, wrapper in wrappers.items():
        # A head that the fused loss skips must skip this too, while an op that replaces a norm runs inside it.
        wrap_forward(module, wrapper, innermost=wrapper.func is _parallel_linear)
    for parent, layers in gathering_parents.items():
        for layer in layers:
            for module in layer.modules():
                vars(module)["_parameters"] = _GatheringParameters(vars(module)["_parameters"])
        wrap_forward(parent, partial(_gather_on_read, group, layers))
    job.model.register_forward_hook(shared_input.forget)


def local_parameter(group: TorchGroup, parameter: Tensor) -> Tensor:
    """What a layer that tp splits computes with. A replicated parameter gets only a part of its gradient there."""
    is_split = is_sharded(parameter) and "tp" in parameter.device_mesh.mesh_dim_names  # type: ignore[attr-defined]
    return local(parameter) if is_split else group.copy_to_region(local(parameter))


def linear_cross_entropy(
    group: TorchGroup, on_shard: Callable[..., Any], x: Tensor, weight: Any, targets: Tensor, bias: Any, **options: Any
) -> Any:
    """Vocabulary-parallel cross-entropy: only two numbers for each token travel, and never the logits."""
    splits_vocabulary = is_sharded(weight) and weight.placements[-1].is_shard(0)
    if not splits_vocabulary:
        return on_shard(x, _gathered(group, weight), targets, _gathered(group, bias), **options)
    local_ids = group.local_slice(weight.shape[0])
    if bias is not None:
        bias = bias.to_local() if is_sharded(bias) else group.copy_to_region(bias)[local_ids]
    logit_and_lse = torch.stack(
        on_shard(group.copy_to_region(x), weight.to_local(), targets - local_ids.start, bias, **options)
    )
    by_shard = group.gather_from_region(logit_and_lse[None], 0, group.size)
    return merge_vocabulary_shards(*by_shard.unbind(1))


@dataclass
class _SharedInput:
    """Layers that share an input, as q, k and v do, also share the all-reduce of its gradient."""

    group: TorchGroup
    #: The last input, its `grad_fn` at that time, and its copy in the region.
    last: tuple[Tensor, Any, Tensor] | None = None

    def copy_to_region(self, x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if x.grad_fn is None:  # A parameter, which may change between calls.
            return self.group.copy_to_region(x)
        if self.last is not None:
            last_input, last_grad_fn, last_copy = self.last
            if last_input is x and last_grad_fn is x.grad_fn:
                return last_copy
        copy = self.group.copy_to_region(x)
        self.last = (x, x.grad_fn, copy)
        return copy

    def forget(self, *unused: Any) -> None:
        self.last = None

    def __deepcopy__(self, memo: Any) -> "_SharedInput":
        return _SharedInput(self.group)


def _wrappers(job: Job, shared_input: _SharedInput) -> dict[nn.Module, Any]:
    """The wrapper for the `forward` of each module that tp concerns. Experts are left to their own strategy."""
    model = job.model
    group = shared_input.group
    layers = job.placement.layers
    wrappers: dict[nn.Module, Any] = {}
    for weight in job.inventory.weights:
        if weight.is_linear:
            placed = layers[weight.path]
            if not weight.grouped and (placed.tp_dim is not None or placed.split_in or placed.split_out):
                layer = model.get_submodule(weight.path)
                wrappers[layer] = partial(_parallel_linear, shared_input, placed, weight.shape)
                if placed.tp_dim == IN and hasattr(layer, "sum_over_inputs"):  # DoRA's norms span all the shards.
                    vars(layer)["sum_over_inputs"] = group.reduce_from_region
        elif "tp" in axes_in(job.specs[weight.path]):
            owner = _parent_of(model, weight.path)
            splits_ids = "tp" in job.specs[weight.path][0]
            is_plain_embedding = isinstance(owner, nn.Embedding) and owner.max_norm is None
            wrapper = _parallel_embedding if splits_ids and is_plain_embedding else _with_gathered_parameters
            wrappers[owner] = partial(wrapper, group)
    for path in job.inventory.between:
        sibling_prefix = path[: path.rfind(".") + 1]
        if any(placed.split_out for name, placed in layers.items() if name.startswith(sibling_prefix)):
            wrappers[model.get_submodule(path)] = partial(_on_split_activations, group)
    return wrappers


def _parents_of_gathered_layers(job: Job) -> dict[nn.Module, list[nn.Module]]:
    """By parent, the column-parallel layers whose output is gathered, so that the parent takes them to be whole."""
    model = job.model
    head = output_head(model)
    by_parent: dict[nn.Module, list[nn.Module]] = {}
    for weight in job.inventory.weights:
        if not weight.is_linear or weight.grouped or not weight.path:
            continue
        placed = job.placement.layers[weight.path]
        layer = model.get_submodule(weight.path)
        if placed.tp_dim == OUT and not placed.split_out and layer is not head:
            by_parent.setdefault(_parent_of(model, weight.path), []).append(layer)
    return by_parent


def _parent_of(model: nn.Module, path: str) -> nn.Module:
    return model.get_submodule(path.rpartition(".")[0])


def _share_rng_state(group: TorchGroup, device: torch.device) -> None:
    """Activations that all of tp compute must have the same dropout, however the processes were seeded."""
    owners = [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]
    for owner in owners:
        state = owner.get_rng_state().to(device)
        dist.broadcast(state, group=group.process_group, group_src=0)
        owner.set_rng_state(state.cpu())


def _parallel_linear(
    shared_input: _SharedInput,
    placed: PlacedWeight,
    shape: tuple[int, ...],
    layer: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A column-parallel or row-parallel layer, with activations split or gathered as its neighbours need them."""
    (x,) = [*args, *kwargs.values()]
    group = shared_input.group
    is_column_parallel = placed.tp_dim == OUT
    is_row_parallel = placed.tp_dim == IN

    def local_weight(path: str, parameter: Tensor) -> Tensor:
        shard = local_parameter(group, parameter)
        # Partial results are summed, so only one process adds the bias.
        adds_nothing = is_row_parallel and path.endswith("bias") and group.rank > 0
        return shard * 0 if adds_nothing else shard

    if placed.split_in and not is_row_parallel:
        x = group.gather_from_region(x, -1, shape[IN])
    elif is_row_parallel and not placed.split_in:
        x = group.scatter_to_region(x, -1)

    if placed.tp_dim is None:
        y = forward(x)
    else:
        features = group.local_slice(shape[placed.tp_dim])
        feature_count = features.stop - features.start
        with substituted_parameters(layer, local_weight), local_features(layer, placed.tp_dim, feature_count):
            y = forward(shared_input.copy_to_region(x)) if is_column_parallel else group.reduce_from_region(forward(x))

    if placed.split_out and not is_column_parallel:
        y = group.scatter_to_region(y, -1)
    elif is_column_parallel and not placed.split_out:
        y = group.gather_from_region(y, -1, shape[OUT])
    if not is_column_parallel:
        shared_input.forget()
    return y


def _parallel_embedding(
    group: TorchGroup, table: nn.Embedding, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Each process looks up the ids that it has, and gives zeros for the others."""
    inputs = (*args, *kwargs.values())
    only_looks_up = type(table).forward is nn.Embedding.forward or hasattr(table, "embed_scale")
    if len(inputs) != 1 or not only_looks_up:
        return _with_gathered_parameters(group, table, forward, *args, **kwargs)
    (ids,) = inputs
    local_ids = group.local_slice(table.num_embeddings)
    # An id outside the whole table goes to the first or last process, which fails as one device would.
    is_first = group.rank == 0
    is_last = local_ids.stop == table.num_embeddings
    is_local = ((ids >= local_ids.start) | is_first) & ((ids < local_ids.stop) | is_last)
    padding_id = table.padding_idx
    if padding_id is not None and local_ids.start <= padding_id < local_ids.stop:
        table.padding_idx = padding_id - local_ids.start
    else:
        table.padding_idx = None
    try:
        with substituted_parameters(table, lambda _, parameter: local_parameter(group, parameter)):
            embedded = forward(torch.where(is_local, ids - local_ids.start, 0))
    finally:
        table.padding_idx = padding_id
    return group.reduce_from_region(embedded * is_local.unsqueeze(-1))


def _on_split_activations(
    group: TorchGroup, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A module between split layers, such as a norm of q, finds only a part of its parameters' gradients."""
    with substituted_parameters(module, lambda _, parameter: group.copy_to_region(parameter)):
        return forward(*args, **kwargs)


def _with_gathered_parameters(
    group: TorchGroup, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """tp only stores this module's parameters, and all-gathers them for use."""
    with substituted_parameters(module, lambda _, parameter: _gathered(group, parameter), recurse=False):
        return forward(*args, **kwargs)


def _gathered(group: TorchGroup, parameter: Any) -> Any:
    if not is_sharded(parameter):
        return parameter
    axis = parameter.placements[-1].dim
    return group.gather_from_region(parameter.to_local(), axis, parameter.shape[axis])


class _GatheringParameters(dict[str, Any]):
    """A module's parameters. While it has a group, each is all-gathered if it is read as an attribute."""

    group: TorchGroup | None = None

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        return parameter if self.group is None else _gathered(self.group, parameter)


def _gather_on_read(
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
