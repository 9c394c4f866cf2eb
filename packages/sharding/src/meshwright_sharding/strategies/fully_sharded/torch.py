"""Applies FSDP2 to each block, and to the rest of the model."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.overrides import TorchFunctionMode

from meshwright import UsageError
from meshwright.modules import blocks, join
from meshwright.modules.torch import has_bf16
from meshwright.preparation import IS_CONDITIONAL
from meshwright.runtime.torch import tensors_in
from meshwright_sharding.offload.torch import DiskOffload
from meshwright_sharding.specs import axes_in, dimension_of
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.fully_sharded import is_managed_by_fsdp
from meshwright_sharding.strategies.placing.torch import root_mesh
from meshwright_sharding.strategies.placing.torch.sharded_state import SHARDED_STATE


def apply(job: Job) -> None:
    model = job.model
    options = job.options
    units = _fully_shard_units(job)
    block_units = [unit for path, unit in units.items() if path and path not in job.inventory.experts]
    if options.offloads:
        _offload(job, block_units)
    _set_prefetch(block_units, options.prefetch)
    conditional = [module for module in model.modules() if IS_CONDITIONAL.own(module)]
    if any(parameter.requires_grad for module in conditional for parameter in module.parameters()):
        for unit in block_units:
            unit.register_forward_pre_hook(_require_input_gradient, prepend=True, with_kwargs=True)

    state = SHARDED_STATE.of(model)
    state.sync_switches.append(partial(_defer_gradient_sync, model, options.zero))
    state.reshards += [unit.reshard for unit in units.values()]
    root_hooks = _RootHooks(list(units.values()))
    model.register_forward_pre_hook(root_hooks.before_forward, prepend=True)
    model.register_forward_hook(root_hooks.after_forward)


def _offload(job: Job, block_units: list[Any]) -> None:
    managed = {path: parameter for path, parameter in job.model.named_parameters() if _is_managed_here(job, path)}
    for parameter in managed.values():
        parameter.offloaded_to = torch.device("cpu")
    if (disk := job.torch_run.disk) is not None:
        DiskOffload(disk, job.model, list(managed), block_units, job.options.prefetch)


def _is_managed_here(job: Job, path: str) -> bool:
    return is_managed_by_fsdp(job, job.specs[path]) and job.is_held(path)


def _fully_shard_units(job: Job) -> dict[str, Any]:
    """Call `fully_shard` on each unit that has parameters for it, and on the root. Returns the units by path."""
    options = job.options
    paths = {parameter: path for path, parameter in job.model.named_parameters()}
    ignored = {parameter for parameter, path in paths.items() if not _is_managed_here(job, path)}
    in_linear_layers = {path for weight in job.inventory.weights if weight.is_linear for path in weight.paths}
    pin_memory = job.torch_run.device.type != "cpu" and options.offload_folder is None
    offload_policy = CPUOffloadPolicy(pin_memory=pin_memory) if options.offloads else OffloadPolicy()

    def shard_placement(parameter: nn.Parameter) -> Shard:
        return Shard(dimension_of(job.placement.storage_axis, job.specs[paths[parameter]]) or 0)

    units = {}
    for path in _unit_paths(job):
        module = job.model.get_submodule(path)
        is_root = not path
        # An inner unit has replaced its parameters, so they are not in `paths`.
        managed = [paths[p] for p in module.parameters() if p in paths and p not in ignored]
        if not (managed or is_root):
            continue
        mesh = root_mesh(job, job.specs[managed[0]] if managed else ())
        # Older versions would cast the integers too, in which quantized weights are kept.
        casts_only_floats = torch.__version__ >= "2.13" or all(p.is_floating_point() for p in module.parameters())
        may_cast = casts_only_floats and in_linear_layers.issuperset(managed)
        with _IntegersStayFrozen():
            units[path] = fully_shard(
                module,
                mesh=mesh["replicas", "shards"] if mesh.size(0) > 1 else mesh["shards"],
                reshard_after_forward=not (is_root or options.zero),
                shard_placement_fn=shard_placement,
                mp_policy=_mixed_precision_policy(job) if may_cast else MixedPrecisionPolicy(),
                offload_policy=offload_policy,
                ignored_params=ignored,
            )
        module.register_forward_hook(_make_output_hookable, prepend=True)
        _reduce_unused_parameters(units[path])
    return units


def _unit_paths(job: Job) -> list[str]:
    """Inner units first. Experts have a mesh of their own, and a block that shares a weight is left to the root.

    So is a module that a pass may skip, such as a vision tower: the ranks that call it would wait for the others.
    """
    conditional = tuple(f"{path}." for path, module in job.model.named_modules() if IS_CONDITIONAL.own(module))
    paths_by_identity: dict[int, set[str]] = defaultdict(set)
    for path, identity in job.inventory.identities.items():
        paths_by_identity[identity].add(path)
    tied = [paths for paths in paths_by_identity.values() if len(paths) > 1]

    def shares_a_weight(block: str) -> bool:
        return any({path.startswith(f"{block}.") for path in paths} == {True, False} for paths in tied)

    experts = [
        path
        for path, names in job.inventory.experts.items()
        if "ep" in axes_in(job.placement.layers[join(path, names[0])].specs[0])
    ]
    separate_blocks = [block for block in blocks(job.model) if not shares_a_weight(block)]
    always_called = [path for path in (*experts, *separate_blocks) if not f"{path}.".startswith(conditional)]
    return list(dict.fromkeys([*always_called, ""]))


def _mixed_precision_policy(job: Job) -> MixedPrecisionPolicy:
    """Linear layers cast their weights to the compute dtype anyway, so they can be all-gathered in it."""
    precision = job.plan.section("precision")
    if precision is None:
        return MixedPrecisionPolicy()
    policy = precision.policy(has_bf16=has_bf16(job.torch_run.device))
    if policy.compute == policy.params:
        return MixedPrecisionPolicy()
    return MixedPrecisionPolicy(
        param_dtype=getattr(torch, policy.compute),
        reduce_dtype=getattr(torch, policy.params),
        cast_forward_inputs=False,
    )


class _IntegersStayFrozen(TorchFunctionMode):
    """torch 2.11 makes each shard trainable before it freezes it, which quantized codes cannot be."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.requires_grad_ and not (args[0].is_floating_point() or args[0].is_complex()):
            return args[0]
        return function(*args, **(kwargs or {}))


def _reduce_unused_parameters(unit: Any) -> None:
    """Processes that used different parameters would otherwise add up gradients that do not belong together."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # From torch 2.13.
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    elif group := unit._get_fsdp_state()._fsdp_param_group:
        original_post_backward = group.post_backward

        def post_backward(*args: Any) -> None:
            if group.reduce_grads:
                _fill_missing_gradients(group)
            original_post_backward(*args)

        group.post_backward = post_backward


def _fill_missing_gradients(group: Any) -> None:
    for fsdp_parameter in group.fsdp_params:
        gathered = getattr(fsdp_parameter, "_unsharded_param", None)
        if gathered is not None and gathered.requires_grad and gathered.grad is None:
            gathered.grad = torch.zeros_like(gathered)


def _set_prefetch(units: list[Any], ahead: int) -> None:
    for index, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(units[index + 1 : index + 1 + ahead])
        if ahead > 1:  # FSDP2 fetches one block ahead by itself, in the order that it saw.
            preceding = units[max(0, index - ahead) : index]
            unit.set_modules_to_backward_prefetch(preceding[::-1])


def _require_input_gradient(unit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """FSDP2 reduces a block's gradients early only if its input needs one, as it does after a tower that trains.

    A rank that skipped the tower would otherwise run its collectives in another order.
    """
    floats = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point()]
    if not torch.is_grad_enabled() or not floats or _has_gradients((args, kwargs)):
        return None
    hidden = floats[0].detach().requires_grad_()
    new_args = tuple(hidden if x is floats[0] else x for x in args)
    return new_args, {name: hidden if x is floats[0] else x for name, x in kwargs.items()}


def _make_output_hookable(unit: nn.Module, args: Any, output: Any) -> Any:
    """FSDP2 learns of the backward pass from hooks on a unit's output. A view loses them if it is changed in place."""
    if isinstance(output, Tensor):
        return output.clone() if output.requires_grad and output._base is not None else None
    if _has_gradients(getattr(output, "__dict__", None)) and not _has_gradients(output):
        raise UsageError(
            f"{type(unit).__name__} returns a {type(output).__name__}, in which FSDP cannot find the tensors. "
            "Return tensors, or tuples, lists, dicts or dataclasses of them."
        )
    return None


def _has_gradients(tree: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(tree))


class _RootHooks:
    """Hooks on the root, for the passes that users make before or between their training steps."""

    def __init__(self, units: list[Any]) -> None:
        self.units = units
        self.has_run = False
        self.has_trained = False
        self.shard_ids: set[int] = set()

    def before_forward(self, model: nn.Module, args: Any) -> None:
        # FSDP2 keeps the buffers of its first gather. Made in inference mode, they could never be trained with.
        if not self.has_run and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                for unit in self.units:
                    unit.unshard()
                    unit.reshard()
        self.has_run = True
        if not self.has_trained:
            self.shard_ids = set(map(id, model.parameters()))

    def after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        """Until a backward pass, some of the model's parameters are gathered copies."""
        if not torch.is_grad_enabled():
            for unit in self.units:
                unit.reshard()
        elif not self.has_trained:
            SHARDED_STATE.of(model).gathered_copies = set(map(id, model.parameters())) - self.shard_ids
            self.has_trained = True


def _defer_gradient_sync(model: Any, zero: int, deferred: bool) -> None:
    if zero == 1:
        model.set_requires_gradient_sync(not deferred)
    else:
        model.set_requires_all_reduce(not deferred)
    if zero:
        model.set_reshard_after_backward(not deferred)
