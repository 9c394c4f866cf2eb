"""The attention op under sp and tp in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from meshwright import UsageError
from meshwright.modules.torch import wrap_forward
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.sequence import attend_across_shards, is_plain_self_attention
from meshwright_sharding.strategies.sequence.ring import reseed

if TYPE_CHECKING:
    from meshwright_sharding.runtime.torch import TorchMeshRun


def apply(job: Job) -> None:
    if job.sizes["pp"] > 1 and job.dims.heads:  # It has been probed, and a hybrid's stage may have no attention.
        return
    wrap_forward(job.model, partial(_require_attention_op, job.torch_run))


def _require_attention_op(
    run: "TorchMeshRun", model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    calls_before = run.attention_calls
    output = forward(*args, **kwargs)
    if run.attention_calls == calls_before and run.length_shards > 1:
        raise UsageError(
            f"mesh.sp = {run.length_shards} gives each process a part of every row, but this model never called "
            "meshwright.ops.attention, which alone sees the other parts. Attend with that op, or set mesh.sp = 1."
        )
    return output


def attention(
    run: "TorchMeshRun", on_shard: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **arguments: Any
) -> Any:
    if not isinstance(q, Tensor):
        return on_shard(q, k, v, **arguments)
    if q.shape[2] in run.split_head_counts:  # Heads that every process computes must have the same dropout.
        arguments["seed"] = reseed(arguments["seed"], run.tp_group.rank)
    if run.length_shards == 1:
        return on_shard(q, k, v, **arguments)
    if not is_plain_self_attention(q, k, arguments):
        raise UsageError(
            "Under mesh.sp, attention takes as many keys as queries, and no mask, bias, q_offset or return_lse. "
            "Use causal, window, segment_ids and branch_ids, or set mesh.sp = 1."
        )
    run.attention_calls += 1
    if run.options.sp_method != "ring":
        arguments["seed"] = reseed(arguments["seed"], 1021 * run.length_group.rank)
    return attend_across_shards(run.length_group, run.options.sp_method, on_shard, q, k, v, **arguments), None
