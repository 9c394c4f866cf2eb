"""Expert parallelism: each device has some of the experts, and tokens travel to them. None is dropped."""

from meshwright import UsageError
from meshwright_sharding.mesh.sizes import choices, divisors
from meshwright_sharding.strategies import Job, Work


def split_experts(job: Job) -> Work:
    ep = job.sizes["ep"]
    if ep > 1 and not job.inventory.experts:
        raise UsageError(
            f"mesh.ep = {ep} needs a mixture of experts, and this model has none. Use 1, and shard with mesh.fsdp."
        )
    expert_counts = {weight.stack[-1] for weight in job.inventory.kinds if weight.grouped}
    for count in expert_counts:
        if count % ep and job.splits("expert"):
            raise UsageError(
                f"mesh.ep = {ep} does not divide this model's {count} experts. "
                f"Use {choices(divisors(count))}, or shard with mesh.fsdp."
            )
    return job.only_in_torch(_apply)


def _apply(job: Job) -> None:
    from . import torch

    torch.apply(job)
