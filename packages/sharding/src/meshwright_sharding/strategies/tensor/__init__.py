"""Tensor parallelism (Shoeybi et al., 2019, arXiv:1909.08053): each device has a part of each layer's features."""

import math

from meshwright import UsageError
from meshwright.arrays import Array, namespace
from meshwright_sharding.mesh.sizes import choices, divisors
from meshwright_sharding.strategies import Job, Work


def split_layers(job: Job) -> Work:
    tp = job.sizes["tp"]
    facts = job.facts
    if tp == 1 or job.framework == "jax":
        job.warn_if_set("keep_split", "with mesh.tp = 1" if tp == 1 else "since XLA keeps activations split by itself")
    if tp == 1:
        return None
    for heads, kv_heads in sorted(facts.attentions) * job.splits("heads"):
        if heads % tp or kv_heads % tp:
            what = f"{heads} attention" if heads % tp else f"{kv_heads} key and value"
            raise UsageError(
                f"mesh.tp = {tp} does not divide this model's {what} heads. "
                f"Use {choices(divisors(math.gcd(heads, kv_heads)))}, or shard with mesh.fsdp."
            )
    if not (job.placement.uses("tp") or job.inventory.annotated):
        raise UsageError(
            f"mesh.tp = {tp} would split nothing: no partition rule puts a weight on tp, or tp divides none. "
            "Add sharding.rules, or shard with mesh.fsdp."
        )
    return job.in_torch(__name__, "apply")


def join_vocabulary(picked: Array, lse: Array) -> tuple[Array, Array]:
    """The target's logit and the log-sum-exp, from those of the vocabulary's parts along the first axis."""
    xp = namespace(lse)
    peak = xp.stop_gradient(xp.max(lse, axis=0))
    return xp.sum(picked, axis=0), peak + xp.log(xp.sum(xp.exp(lse - peak), axis=0))
