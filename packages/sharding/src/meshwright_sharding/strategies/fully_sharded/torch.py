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
from meshwright.runtime.torch import tensors_in
from meshwright_sharding.specs import axes_in
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.fully_sharded import is_managed
from meshwright_sharding.strategies.placing.torch import root_mesh


def apply(job: Job) -> None:
    model = job.model
    options = job.options
    paths = {parameter: path for path, parameter in model.named_parameters()}
    ignored = {parameter for parameter, path in paths.items() if not is_managed(job, job.specs[path])}
    in_layers = {path for weight in job.inventory.weights if weight.is_linear for path in weight.paths}
    offload = CPUOffloadPolicy(pin_memory=job.run.device.type != "cpu") if options.offload else OffloadPolicy()

    def cut(parameter: nn.Parameter) -> Shard:
        spec = job.specs[paths[parameter]]
        return Shard(next((i for i, axes in enumerate(spec) if job.placement.storage in axes), 0))

    units = {}
    for path in _units(job):
        module = model.get_submodule(path)
        own = [paths[parameter] for parameter in module.parameters() if parameter in paths and parameter not in ignored]
        if path and not own:
            continue
        mesh = root_mesh(job, job.specs[own[0]] if own else ())
        # Older versions would round the integers too, in which quantized weights are kept.
        rounds = torch.__version__ >= "2.13" or all(x.is_floating_point() for x in module.parameters())
        with _IntegersStayFrozen():
            units[path] = fully_shard(
                module,
                mesh=mesh["replicas", "shards"] if mesh.size(0) > 1 else mesh["shards"],
                reshard_after_forward=bool(path) and not options.zero,
                shard_placement_fn=cut,
                mp_policy=_policy(job) if rounds and in_layers.issuperset(own) else MixedPrecisionPolicy(),
                offload_policy=offload,
                ignored_params=ignored,
            )
        module.register_forward_hook(_hookable, prepend=True)
        _reduce_unused(units[path])
    for path, parameter in model.named_parameters() if options.offload else ():
        if is_managed(job, job.specs[path]):
            parameter.offloaded_to = torch.device("cpu")
    _prefetch([unit for path, unit in units.items() if path and path not in job.inventory.experts], options.prefetch)
    spread = model.meshwright_spread
    spread.deferrals.append(partial(_defer, model, options.zero))
    spread.reshards += [unit.reshard for unit in units.values()]
    first = _FirstPasses(list(units.values()))
    model.register_forward_pre_hook(first.before, prepend=True)
    model.register_forward_hook(first.after)


def _units(job: Job) -> list[str]:
    """Inner ones first. Experts have a mesh of their own, and a block that shares a weight is left to the root."""
    users: dict[int, set[str]] = defaultdict(set)
    for path, identity in job.inventory.identities.items():
        users[identity].add(path)
    tied = [paths for paths in users.values() if len(paths) > 1]
    experts = [
        path
        for path, names in job.inventory.experts.items()
        if "ep" in axes_in(job.placement.layers[join(path, names[0])].specs[0])
    ]
    apart = [
        block
        for block in blocks(job.model)
        if all(len({path.startswith(f"{block}.") for path in paths}) == 1 for paths in tied)
    ]
    return list(dict.fromkeys([*experts, *apart, ""]))


def _policy(job: Job) -> MixedPrecisionPolicy:
    """Linear layers round their weights to the products' dtype anyway, so they can travel in it."""
    precision = job.plan.section("precision")
    policy = precision and precision.policy(has_bf16=has_bf16(job.run.device))
    if not policy or policy.compute == policy.params:
        return MixedPrecisionPolicy()
    return MixedPrecisionPolicy(
        getattr(torch, policy.compute), getattr(torch, policy.params), cast_forward_inputs=False
    )


class _IntegersStayFrozen(TorchFunctionMode):
    """torch 2.11 makes each share trainable before it freezes it, which quantized codes cannot be."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.requires_grad_ and not (args[0].is_floating_point() or args[0].is_complex()):
            return args[0]
        return function(*args, **(kwargs or {}))


def _reduce_unused(unit: Any) -> None:
    """Processes that used different parameters would otherwise add up gradients that do not belong together."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # From torch 2.13.
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    elif group := unit._get_fsdp_state()._fsdp_param_group:
        reduce = group.post_backward

        def post_backward(*unused: Any) -> None:
            for share in group.fsdp_params if group.reduce_grads else ():
                whole = getattr(share, "_unsharded_param", None)
                if whole is not None and whole.requires_grad and whole.grad is None:
                    whole.grad = torch.zeros_like(whole)
            reduce(*unused)

        group.post_backward = post_backward


def _prefetch(units: list[Any], ahead: int) -> None:
    for i, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(units[i + 1 : i + 1 + ahead])
        if ahead > 1:  # FSDP2 fetches one block ahead by itself, in the order that it saw.
            unit.set_modules_to_backward_prefetch(units[max(0, i - ahead) : i][::-1])


def _hookable(unit: nn.Module, args: Any, output: Any) -> Any:
    """FSDP2 learns of the backward pass from hooks on a unit's output. A view loses them if it is changed in place."""
    if isinstance(output, Tensor):
        return output.clone() if output.requires_grad and output._base is not None else None
    seen, hidden = (any(y.requires_grad for y in tensors_in(x)) for x in (output, getattr(output, "__dict__", None)))
    if hidden and not seen:
        raise UsageError(
            f"{type(unit).__name__} returns a {type(output).__name__}, in which FSDP cannot find the tensors. "
            "Return tensors, or tuples, lists, dicts or dataclasses of them."
        )
    return None


class _FirstPasses:
    """Hooks on the root, for the passes that users make before or between their training steps."""

    def __init__(self, units: list[Any]) -> None:
        self.units = units
        self.has_run = False
        self.has_trained = False

    def before(self, model: nn.Module, args: Any) -> None:
        # FSDP2 keeps the buffers of its first gather. Made in inference mode, they could never be trained with.
        if not self.has_run and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                for unit in self.units:
                    unit.unshard()
                    unit.reshard()
        self.has_run = True
        if not self.has_trained:
            self.shares = set(map(id, model.parameters()))

    def after(self, model: Any, args: Any, output: Any) -> None:
        """Until a backward pass, some of the model's parameters are gathered copies."""
        if not torch.is_grad_enabled():
            for unit in self.units:
                unit.reshard()
        elif not self.has_trained:
            model.meshwright_spread.copies = set(map(id, model.parameters())) - self.shares
            self.has_trained = True


def _defer(model: Any, zero: int, deferred: bool) -> None:
    if zero == 1:
        model.set_requires_gradient_sync(not deferred)
    else:
        model.set_requires_all_reduce(not deferred)
    if zero:
        model.set_reshard_after_backward(not deferred)
