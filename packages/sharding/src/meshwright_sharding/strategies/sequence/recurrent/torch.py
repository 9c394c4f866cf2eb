"""The ops of hybrid models under sp in PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from meshwright_sharding.collectives.torch import TorchGroup
from meshwright_sharding.strategies.sequence.recurrent import convolve_across_shards


def gated_delta_rule(group: TorchGroup, on_shard: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """An initial or a returned state is that of whole sequences, and is the same in every process."""
    *tokens, segment_ids, initial_state = arrays
    q = tokens[0]
    if not isinstance(q, Tensor):
        return on_shard(*arrays, **options)
    if segment_ids is not None:
        segment_ids = group.all_gather(segment_ids, 1)
    has_states = initial_state is not None or options["return_state"]
    if has_states or q.shape[2] % group.size:
        whole = [group.differentiable_all_gather(x, 1) for x in tokens]
        output, state = on_shard(*whole, segment_ids, initial_state, **options)
        return output[:, group.local_slice(output.shape[1])], state
    by_heads = [group.all_to_all(x, split_axis=2, concat_axis=1) for x in tokens]
    output, _ = on_shard(*by_heads, segment_ids, None, **options)
    return group.all_to_all(output, split_axis=1, concat_axis=2), None


def short_convolution(group: TorchGroup, on_shard: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    if not isinstance(arrays[0], Tensor):
        return on_shard(*arrays, **options)
    return convolve_across_shards(group.differentiable_all_gather, group.rank, on_shard, *arrays, **options)


#: By the op's name.
RECURRENT_OPS: dict[str, Callable[..., Any]] = {
    "gated_delta_rule": gated_delta_rule,
    "short_convolution": short_convolution,
}
