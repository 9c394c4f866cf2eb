"""Applies FSDP2 to each block, and to the rest of the model."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from meshwright.modules import blocks, join
from meshwright.modules.torch import has_bf16
from meshwright_sharding.specs import axes_in
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.fully_sharded import is_managed
from meshwright_sharding.strategies.placing.torch import root_mesh


def apply(job: Job) -> None:
    model, options = job.model, job.options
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
        units[path] = fully_shard(
            module,
            mesh=mesh["replicas", "shards"] if mesh.size(0) > 1 else mesh["shards"],
            reshard_after_forward=bool(path) and not options.zero,
            shard_placement_fn=cut,
            mp_policy=_policy(job) if in_layers.issuperset(own) else MixedPrecisionPolicy(),
            offload_policy=offload,
            ignored_params=ignored,
        )
        if hasattr(units[path], "set_reduce_scatter_unused_params"):  # From torch 2.13.
            units[path].set_reduce_scatter_unused_params(True, recurse=False)
    for path, parameter in model.named_parameters() if options.offload else ():
        if is_managed(job, job.specs[path]):
            parameter.offloaded_to = torch.device("cpu")
    _prefetch([unit for path, unit in units.items() if path and path not in job.inventory.experts], options.prefetch)
    model.register_forward_hook(partial(_after_forward, list(units.values())))
    model.meshwright_deferrals.append(partial(_defer, model, options.zero))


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


def _prefetch(units: list[Any], ahead: int) -> None:
    for i, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(units[i + 1 : i + 1 + ahead])
        if ahead > 1:  # FSDP2 fetches one block ahead by itself, in the order that it saw.
            unit.set_modules_to_backward_prefetch(units[max(0, i - ahead) : i][::-1])


def _after_forward(units: list[Any], model: nn.Module, args: Any, output: Any) -> None:
    """With no backward pass to follow, the model's parameters would stay the gathered copies."""
    if not torch.is_grad_enabled():
        for unit in units:
            unit.reshard()


def _defer(model: Any, zero: int, deferred: bool) -> None:
    if zero == 1:
        model.set_requires_gradient_sync(not deferred)
    else:
        model.set_requires_all_reduce(not deferred)
    if zero:
        model.set_reshard_after_backward(not deferred)
