"""Pipeline parallelism (Huang et al., 2019, arXiv:1811.06965): each device has some of the blocks, its *stage*."""

from meshwright import UsageError
from meshwright_sharding.placement import is_pipelined
from meshwright_sharding.strategies import Job, Work

_OTHER_AXIS = "Use 1, and shard with mesh.fsdp."


def split_blocks(job: Job) -> Work:
    pp = job.sizes["pp"]
    if pp == 1:
        job.warn_if_set("virtual_stages", "with mesh.pp = 1")
        return None
    if job.why_not_pp:
        raise UsageError(f"mesh.pp = {pp} cannot split this model's blocks: {job.why_not_pp}. {_OTHER_AXIS}")
    if getattr(job.plan.section("model"), "balance_loss", 0):
        raise UsageError(
            f"model.balance_loss is taken over all layers at once, and mesh.pp = {pp} keeps them apart. Remove one."
        )
    if job.framework == "jax":
        _check_jax(job)
        return None
    if job.inventory.has_conditional:
        raise UsageError(f"mesh.pp = {pp} cannot split a model with a vision tower. {_OTHER_AXIS}")
    job.stages  # noqa: B018 - reading them checks them
    return job.only_in_torch(_apply)


def _check_jax(job: Job) -> None:
    pp = job.sizes["pp"]
    job.warn_if_set("virtual_stages", "in JAX")
    if getattr(job.plan.section("precision"), "name", None) == "fp8-delayed":
        raise UsageError('In JAX, mesh.pp cannot keep the amaxes of "fp8-delayed". Use "fp8-tensor" or "fp8-row".')
    longest = max((weight.stacked_layers for weight in job.inventory.weights), default=0)
    if not longest:
        raise UsageError(f"In JAX, mesh.pp needs the stacked layers of a model that Pretrained opens. {_OTHER_AXIS}")
    # The planner's model has not been stacked for every mesh that it tries.
    has_stages = job.run is None or any(is_pipelined(weight, job.sizes) for weight in job.inventory.weights)
    if longest < pp or not has_stages:
        raise UsageError(
            f"In JAX, mesh.pp = {pp} needs so many layers of one kind, and this model repeats one {longest} time(s) "
            f"at most. Use a smaller size, or mesh.fsdp."
        )


def _apply(job: Job) -> None:
    from . import torch

    torch.apply(job)
