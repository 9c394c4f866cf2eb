"""FSDP and ZeRO (Rajbhandari et al., 2020, arXiv:1910.02054): each device keeps a share of the state.

Both keep the master weights in shares, so a stock optimizer's state is in shares too. FSDP gathers a
block's weights for each pass. ZeRO gathers all once a step, and ZeRO-1 also adds up gradients whole.
"""

import logging

from meshwright import UsageError
from meshwright_sharding.specs import Spec, axes_in
from meshwright_sharding.strategies import Job, Work

_log = logging.getLogger("meshwright.sharding")


def shard_weights(job: Job) -> Work:
    if job.framework == "jax":
        if job.options.offload:
            raise UsageError('sharding.offload works only in PyTorch. Remove the key, or set framework = "torch".')
        job.warn_if_set("prefetch", "since XLA schedules the gathers itself")
    if job.sizes["fsdp"] > 1 and not job.options.zero and not job.placement.uses("fsdp"):
        _check_idle_axis(job)
    storage = "dp" if job.options.zero else "fsdp"
    if not job.options.offload and job.sizes[storage] == 1 and job.framework == "torch":
        job.warn_if_set("prefetch", f"with mesh.{storage} = 1")
    if job.options.zero or (job.sizes["fsdp"] == 1 and not job.options.offload):
        return None
    return job.in_torch(__name__, "apply")


def _check_idle_axis(job: Job) -> None:
    """An fsdp axis that shards no weight still splits the rows, as dp does. That is a mistake only if it was sized."""
    problem = (
        f"mesh.fsdp = {job.sizes['fsdp']} would shard nothing: the partition rules, sharding.min_size and the "
        "shapes leave every weight replicated."
    )
    is_annotated = bool(job.inventory.annotated)
    if job.plan.mesh.sizes()["fsdp"] != -1 and not is_annotated:
        raise UsageError(f"{problem} Change those, or use mesh.dp.")
    if job.run is not None and not is_annotated:
        _log.warning("%s It splits only the rows, as mesh.dp does.", problem)


def shard_optimizer(job: Job) -> Work:
    if not job.options.zero:
        return None
    if job.sizes["fsdp"] > 1:
        raise UsageError(
            f"sharding.zero = {job.options.zero} shards the optimizer over dp, but mesh.fsdp = {job.sizes['fsdp']} "
            "shards it already. Set mesh.dp = -1 and mesh.fsdp = 1, or remove sharding.zero."
        )
    if job.sizes["dp"] == 1 and not job.options.offload:
        job.warn_if_set("zero", "with mesh.dp = 1")
        return None
    return job.in_torch(__name__, "apply")


def is_managed(job: Job, spec: Spec) -> bool:
    """Whether, in PyTorch, FSDP2 holds a parameter of this spec. To offload, it takes every matrix."""
    return job.placement.storage in axes_in(spec) or (
        job.options.offload and len(spec) > 1 and job.sizes[job.placement.storage] == 1
    )
