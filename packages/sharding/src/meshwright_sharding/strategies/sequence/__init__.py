"""Sequence parallelism: each device has a run of every row's tokens, and attention alone crosses them."""

import math
from collections.abc import Callable
from typing import Any

from meshwright import UsageError
from meshwright.arrays import Array, namespace
from meshwright_sharding.collectives import Group
from meshwright_sharding.mesh.sizes import check_length, choices, divisors
from meshwright_sharding.strategies import Job, Work
from meshwright_sharding.strategies.sequence.ring import ring_attention


def split_rows(job: Job) -> Work:
    sp = job.sizes["sp"]
    if not job.splits("length"):
        job.warn_if_set("sp_method", "as rows are not split")
        return None
    if job.whole_rows:
        raise UsageError(
            f"mesh.sp = {sp} cannot split this model's rows: {job.whole_rows}. Use 1, and shard with mesh.fsdp."
        )
    if length := getattr(job.plan.section("data"), "seq_len", None):
        check_length(length, sp, "data.seq_len")
    if job.options.sp_method == "all_to_all" and job.facts.heads:
        _check_heads(job.facts.heads // (job.sizes["tp"] if job.splits("heads") else 1), sp)
    return job.in_torch(__name__, "apply")


def _check_heads(heads: int, sp: int) -> None:
    if heads % sp:
        raise UsageError(
            f"mesh.sp = {sp} does not divide the {heads} attention heads on a device, as all_to_all needs. "
            f'Use {choices(divisors(heads))}, or set sharding.sp_method = "ring".'
        )


def is_self_attention(q: Array, k: Array, arguments: dict[str, Any]) -> bool:
    """Whether the call can stay split along its length."""
    plain = all(arguments[name] is None for name in ("mask", "bias", "q_offset"))
    return plain and not arguments["return_lse"] and q.shape[1] == k.shape[1]


def attend(
    group: Group, method: str, on_shard: Callable[..., Any], q: Array, k: Array, v: Array, **arguments: Any
) -> Array:
    """This device's part of the output, given its parts of the inputs."""
    if method == "ring":
        return ring_attention(group, on_shard, q, k, v, **arguments)
    # Each device takes some heads at their whole length (Jacobs et al., 2023, arXiv:2309.14509).
    _check_heads(q.shape[2], group.size)
    if (copies := group.size // math.gcd(group.size, k.shape[2])) > 1:
        k, v = (namespace(x).repeat(x, copies, axis=2) for x in (k, v))
    for name in ("segment_ids", "kv_segment_ids"):
        arguments[name] = None if arguments[name] is None else group.all_gather(arguments[name], 1)
    output, _ = on_shard(*(group.all_to_all(x, 2, 1) for x in (q, k, v)), **arguments)
    return group.all_to_all(output, 1, 2)
