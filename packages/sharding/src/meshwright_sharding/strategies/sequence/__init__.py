"""Sequence parallelism: each device has a contiguous part of every sequence, and only attention crosses the parts."""

import math
from collections.abc import Callable
from typing import Any

from meshwright import UsageError
from meshwright.arrays import Array, namespace
from meshwright_sharding.collectives import Group
from meshwright_sharding.mesh.sizes import check_length, choices, divisors
from meshwright_sharding.strategies import Job, Work
from meshwright_sharding.strategies.sequence.ring import KEY_IDS, QUERY_IDS, ring_attention


def split_sequences(job: Job) -> Work:
    sp = job.sizes["sp"]
    if not job.splits("length"):
        job.warn_if_set("sp_method", "as rows are not split")
        return None
    if job.why_not_sp:
        raise UsageError(
            f"mesh.sp = {sp} cannot split this model's rows: {job.why_not_sp}. Use 1, and shard with mesh.fsdp."
        )
    if length := getattr(job.plan.section("data"), "seq_len", None):
        check_length(length, sp, "data.seq_len")
    if job.options.sp_method == "all_to_all" and job.dims.heads:
        head_shards = job.sizes["tp"] if job.splits("heads") else 1
        _check_heads(job.dims.heads // head_shards, sp)
    return job.only_in_torch(_apply)


def _apply(job: Job) -> None:
    from . import torch

    torch.apply(job)


def _check_heads(heads: int, sp: int) -> None:
    if heads % sp:
        raise UsageError(
            f"mesh.sp = {sp} does not divide the {heads} attention heads on a device, as all_to_all needs. "
            f'Use {choices(divisors(heads))}, or set sharding.sp_method = "ring".'
        )


def is_plain_self_attention(q: Array, k: Array, arguments: dict[str, Any]) -> bool:
    """Whether the call can stay split along its length."""
    is_plain = all(arguments[name] is None for name in ("mask", "bias", "q_offset"))
    return is_plain and not arguments["return_lse"] and q.shape[1] == k.shape[1]


def attend_across_shards(
    group: Group, method: str, on_shard: Callable[..., Any], q: Array, k: Array, v: Array, **arguments: Any
) -> Array:
    """This device's shard of attention's output, given its shards of the inputs."""
    if method == "ring":
        return ring_attention(group, on_shard, q, k, v, **arguments)
    # Ulysses: each device takes some heads at their whole length (Jacobs et al., 2023, arXiv:2309.14509).
    _check_heads(q.shape[2], group.size)
    kv_copies = group.size // math.gcd(group.size, k.shape[2])
    if kv_copies > 1:
        k = namespace(k).repeat(k, kv_copies, axis=2)
        v = namespace(v).repeat(v, kv_copies, axis=2)
    for name in (*QUERY_IDS, *KEY_IDS):
        if arguments.get(name) is not None:
            arguments[name] = group.all_gather(arguments[name], 1)
    if arguments["sinks"] is not None:
        arguments["sinks"] = arguments["sinks"].reshape(group.size, -1)[group.rank]
    by_heads = (group.all_to_all(x, split_axis=2, concat_axis=1) for x in (q, k, v))
    output, _ = on_shard(*by_heads, **arguments)
    return group.all_to_all(output, split_axis=1, concat_axis=2)
