"""The bytes that a device sends in one optimizer step, along each axis, by ring algorithms."""

from collections import Counter

from meshwright_sharding.placement import IN, OUT
from meshwright_sharding.planner.shares import Shares
from meshwright_sharding.specs import axes_in, ways
from meshwright_sharding.strategies.data import DATA_AXES


def traffic_bytes(shares: Shares, tokens: int, micro_batches: int, remat: bool, on_cpu: bool) -> dict[str, int]:
    """`tokens` is a device's in one micro-batch. The averaging of replicas' gradients counts as dp."""
    sent = _weights(shares, micro_batches, remat, on_cpu)
    sent.update({axis: each * tokens * micro_batches for axis, each in _per_token(shares, 1 + remat).items()})
    return {axis: round(sent[axis]) for axis in shares.sizes if sent[axis]}


def _others(count: int) -> float:
    return (count - 1) / count


def _weights(shares: Shares, micro_batches: int, remat: bool, on_cpu: bool) -> Counter[str]:
    sent: Counter[str] = Counter()
    zero = shares.job.options.zero
    storage = shares.job.placement.storage
    scatter = 2 if on_cpu and shares.is_torch else 1  # gloo does a reduce-scatter as an all-reduce.
    for share in shares.parameters:
        if share.is_gathered:
            # The weights outside the blocks stay gathered for the backward pass.
            passes = 1 + share.in_block * (1 + (remat and not shares.is_torch))
            each = shares.travelling(share) * (1 if zero else passes * micro_batches)
            times = 1 if zero == 1 and shares.is_torch else micro_batches
            each += scatter * share.size * share.part.trainable * times
            sent[storage] += round(each * share.used * share.count * _others(shares.sizes[storage]))
        if share.part.trainable:
            replicas = ways({*DATA_AXES} - {*axes_in(share.spec)}, shares.sizes)
            times = 1 if shares.is_torch else micro_batches
            sent["dp"] += round(2 * _others(replicas) * share.kept * share.size * share.count * times)
    return sent


def _per_token(shares: Shares, forwards: int) -> dict[str, int]:
    facts = shares.facts
    size = shares.compute
    tp = shares.sizes["tp"]
    sp = shares.length_shards
    ep = shares.ep
    summed = 0.0
    for layer in shares.layers:
        if layer.placed.cut == IN:  # Its output, and the gradient of the input of the layers that feed it.
            summed += layer.per_block * layer.weight.shape[OUT] * size * (forwards + 1)
        if shares.is_torch and not layer.weight.grouped:  # Gathers, at half the cost of a sum.
            gathered = layer.weight.shape[OUT] * ((layer.placed.cut == OUT) != layer.placed.split_out) * forwards
            gathered += layer.weight.shape[IN] * ((layer.placed.cut == IN) != layer.placed.split_in)
            summed += layer.per_block * gathered * size / 2
    ends = facts.width * (shares.head.size + size) * ("tp" in axes_in(shares.head.spec))
    queries, keys = (heads * facts.head_dim // shares.head_shards for heads in (facts.heads, 2 * facts.kv_heads))
    across = (2 * queries + keys) * size * _others(sp) * (forwards + 1)
    if shares.job.options.sp_method == "ring" and sp > 1:
        across += keys * (size * (sp - 1) * (forwards + 1) + 4 * sp)
    copies = facts.experts_per_token * _others(ep) if shares.is_torch else ep - 1
    expert_layers = max((layer.per_block for layer in shares.layers if layer.weight.grouped), default=0)
    routed = 2 * (forwards + 1) * copies * facts.width * size * expert_layers
    return {
        "tp": round(2 * _others(tp) * (summed * facts.depth + ends)),
        "sp": round(across * facts.depth),
        "ep": round(routed * facts.depth),
    }
