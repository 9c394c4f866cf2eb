"""FSDP and ZeRO (Rajbhandari et al., 2020, arXiv:1910.02054): each device keeps a shard of the state.

Both shard the master weights, so a stock optimizer's state is sharded too. FSDP all-gathers a block's weights for
each pass. ZeRO all-gathers all of them once a step, and ZeRO-1 also accumulates unsharded gradients.
"""

import logging

from meshwright import UsageError
from meshwright_sharding.specs import Spec, axes_in
from meshwright_sharding.strategies import Job, Work

_log = logging.getLogger("meshwright.sharding")


def shard_weights(job: Job) -> Work:
    """FSDP, and CPU offload."""
    options = job.options
    if job.framework == "jax":
        job.warn_if_set("prefetch", "since XLA schedules the gathers itself")
    if options.offload_folder and job.framework == "torch" and getattr(job.plan.section("train"), "compile", False):
        raise UsageError(
            "train.compile would update all weights at once, and sharding.offload_folder must not. Remove one."
        )
    if job.sizes["fsdp"] > 1 and not options.zero and not job.placement.uses("fsdp"):
        _check_idle_axis(job)
    storage_axis = "dp" if options.zero else "fsdp"
    has_nothing_to_gather = job.sizes[storage_axis] == 1 and not options.offloads
    if has_nothing_to_gather and job.framework == "torch":
        job.warn_if_set("prefetch", f"with mesh.{storage_axis} = 1")
    if options.zero or has_nothing_to_gather:
        return None
    return job.only_in_torch(_apply)


def _check_idle_axis(job: Job) -> None:
    """An fsdp axis that shards no weight still splits the batch, as dp does. That is a mistake only if it was sized."""
    if job.inventory.annotated:
        return
    problem = (
        f"mesh.fsdp = {job.sizes['fsdp']} would shard nothing: the partition rules, sharding.min_size and the "
        "shapes leave every weight replicated."
    )
    if job.plan.mesh.sizes()["fsdp"] != -1:
        raise UsageError(f"{problem} Change those, or use mesh.dp.")
    if job.run is not None:
        _log.warning("%s It splits only the rows, as mesh.dp does.", problem)


def shard_optimizer(job: Job) -> Work:
    """ZeRO, stages 1 and 2."""
    if not job.options.zero:
        return None
    if job.sizes["fsdp"] > 1:
        raise UsageError(
            f"sharding.zero = {job.options.zero} shards the optimizer over dp, but mesh.fsdp = {job.sizes['fsdp']} "
            "shards it already. Set mesh.dp = -1 and mesh.fsdp = 1, or remove sharding.zero."
        )
    if job.sizes["dp"] == 1 and not job.options.offloads:
        job.warn_if_set("zero", "with mesh.dp = 1")
        return None
    return job.only_in_torch(_apply)


def is_managed_by_fsdp(job: Job, spec: Spec) -> bool:
    """Whether, in PyTorch, FSDP2 holds a parameter of this spec. To offload, it takes every matrix."""
    storage_axis = job.placement.storage_axis
    if storage_axis in axes_in(spec):
        return True
    return job.options.offloads and len(spec) > 1 and job.sizes[storage_axis] == 1


def _apply(job: Job) -> None:
    from . import torch

    torch.apply(job)
