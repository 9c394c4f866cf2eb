"""Expert parallelism: each device has some of the experts, and tokens travel to them. None is dropped."""

from meshwright import UsageError
from meshwright_sharding.mesh.sizes import choices, divisors
from meshwright_sharding.strategies import Job, Work


def split_experts(job: Job) -> Work:
    ep = job.sizes["ep"]
    counts = {weight.stack[-1] for weight in job.inventory.kinds if weight.grouped}
    if ep > 1 and not job.inventory.experts:
        raise UsageError(
            f"mesh.ep = {ep} needs Mixtral-style experts, and this model has none. Use 1, and shard with mesh.fsdp."
        )
    for count in counts if job.splits("expert") else ():
        if count % ep:
            raise UsageError(
                f"mesh.ep = {ep} does not divide this model's {count} experts. "
                f"Use {choices(divisors(count))}, or shard with mesh.fsdp."
            )
    return job.in_torch(__name__, "apply")
