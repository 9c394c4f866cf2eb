"""Tensor parallelism (Shoeybi et al., 2019, arXiv:1909.08053): each device has a part of each layer's features."""

import math

from meshwright import UsageError
from meshwright.arrays import Array, namespace
from meshwright_sharding.mesh.sizes import choices, divisors
from meshwright_sharding.strategies import Job, Work


def split_layers(job: Job) -> Work:
    tp = job.sizes["tp"]
    if tp == 1:
        job.warn_if_set("keep_split", "with mesh.tp = 1")
        return None
    if job.framework == "jax":
        job.warn_if_set("keep_split", "since XLA keeps activations split by itself")
    if job.splits("heads"):
        for heads, kv_heads in sorted(job.dims.head_counts):
            _check_heads(heads, kv_heads, tp)
    if not (job.placement.uses("tp") or job.inventory.annotated):
        raise UsageError(
            f"mesh.tp = {tp} would split nothing: no partition rule puts a weight on tp, or tp divides none. "
            "Add sharding.rules, or shard with mesh.fsdp."
        )
    return job.only_in_torch(_apply)


def merge_vocabulary_shards(target_logits: Array, lse: Array) -> tuple[Array, Array]:
    """The target's logit and the log-sum-exp, from those of the vocabulary's shards along the first axis."""
    xp = namespace(lse)
    peak = xp.stop_gradient(xp.max(lse, axis=0))
    return xp.sum(target_logits, axis=0), peak + xp.log(xp.sum(xp.exp(lse - peak), axis=0))


def _check_heads(heads: int, kv_heads: int, tp: int) -> None:
    if heads % tp or kv_heads % tp:
        undivided = f"{heads} attention" if heads % tp else f"{kv_heads} key and value"
        raise UsageError(
            f"mesh.tp = {tp} does not divide this model's {undivided} heads. "
            f"Use {choices(divisors(math.gcd(heads, kv_heads)))}, or shard with mesh.fsdp."
        )


def _apply(job: Job) -> None:
    from . import torch

    torch.apply(job)
