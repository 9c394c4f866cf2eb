"""The bytes that a device sends in one optimizer step, along each axis, by ring algorithms."""

from collections import Counter

from meshwright_sharding.placement import IN, OUT, is_pipelined
from meshwright_sharding.planner.shares import Layer, ParameterShard, Shares
from meshwright_sharding.specs import axes_in, shard_count
from meshwright_sharding.strategies.data import DATA_AXES


def traffic_bytes(shares: Shares, tokens: int, micro_batches: int, *, remat: bool, on_cpu: bool) -> dict[str, int]:
    """`tokens` is a device's in one micro-batch. The all-reduce of replicas' gradients counts as dp."""
    sent: Counter[str] = Counter()
    for shard in shares.parameters:
        if shard.is_gathered:
            sent[shares.job.placement.storage_axis] += _storage_bytes(shares, shard, micro_batches, remat, on_cpu)
        if shard.part.trainable:
            sent["dp"] += _replica_bytes(shares, shard, micro_batches)
    forwards = 2 if remat else 1
    sent["tp"] += _tp_bytes_per_token(shares, forwards) * tokens * micro_batches
    sent["sp"] += _sp_bytes_per_token(shares, forwards) * tokens * micro_batches
    sent["ep"] += _ep_bytes_per_token(shares, forwards) * tokens * micro_batches
    return {axis: sent[axis] for axis in shares.sizes if sent[axis]}


def pipeline_bytes(shares: Shares, tokens_sent: float, micro_batches: int) -> int:
    """Along pp: the hidden states and their gradients, and what is sent of the weights that lie in no one stage."""
    pp = shares.sizes["pp"]
    total = tokens_sent * shares.dims.width * shares.head.itemsize
    for shard in shares.parameters:
        size = shard.stored_numel * shard.itemsize * shard.count
        if shares.is_torch:
            holders = len(shares.job.stages.positions_of(shard.weight.path))
            total += 2 * _remote_fraction(holders) * size * shard.part.trainable
        elif not is_pipelined(shard.weight, shares.sizes):
            total += (pp - 1) * size * (1 + shard.part.trainable) * micro_batches
    return round(total)


def _remote_fraction(devices: int) -> float:
    """The part of an array that a device sends in an all-gather or a reduce-scatter. An all-reduce is both."""
    return (devices - 1) / devices


def _storage_bytes(shares: Shares, shard: ParameterShard, micro_batches: int, remat: bool, on_cpu: bool) -> int:
    """The all-gathers of FSDP or ZeRO, and their reduce-scatters of the gradient."""
    zero = shares.job.options.zero
    if zero:
        gathers = 1
    elif not shard.in_block:  # It stays gathered for the backward pass.
        gathers = micro_batches
    else:
        gathers = (3 if remat and not shares.is_torch else 2) * micro_batches
    per_element = shares.gathered_itemsize(shard) * gathers
    if shard.part.trainable:
        scatters = 1 if zero == 1 and shares.is_torch else micro_batches
        cost = 2 if on_cpu and shares.is_torch else 1  # gloo does a reduce-scatter as an all-reduce.
        per_element += cost * shard.itemsize * scatters
    devices = shares.sizes[shares.job.placement.storage_axis]
    return round(per_element * shard.compute_numel * shard.count * _remote_fraction(devices))


def _replica_bytes(shares: Shares, shard: ParameterShard, micro_batches: int) -> int:
    """The all-reduce of a gradient among the devices that hold the same shard."""
    replicas = shard_count(set(DATA_AXES) - set(axes_in(shard.spec)), shares.sizes)
    all_reduces = 1 if shares.is_torch else micro_batches
    return round(2 * _remote_fraction(replicas) * shard.stored_numel * shard.itemsize * shard.count * all_reduces)


def _tp_bytes_per_token(shares: Shares, forwards: int) -> int:
    itemsize = shares.compute_itemsize
    in_a_block = 0.0
    for layer in shares.layers:
        if layer.placed.tp_dim == IN:  # It all-reduces its output, and the layers that feed it their input's gradient.
            in_a_block += layer.per_block * layer.weight.shape[OUT] * itemsize * (forwards + 1)
        if shares.is_torch and not layer.weight.grouped:  # An all-gather costs half of an all-reduce.
            in_a_block += layer.per_block * _gathered_features(layer, forwards) * itemsize / 2
    all_reduced = in_a_block * shares.depth
    if "tp" in axes_in(shares.head.spec):  # At the embeddings, and at the head.
        all_reduced += shares.dims.width * (shares.head.itemsize + itemsize)
    return round(2 * _remote_fraction(shares.sizes["tp"]) * all_reduced)


def _gathered_features(layer: Layer, forwards: int) -> int:
    """What is all-gathered where the activations around a layer are not split as its weight is."""
    features = 0
    if layer.placed.split_out != (layer.placed.tp_dim == OUT):
        features += layer.weight.shape[OUT] * forwards
    if layer.placed.split_in != (layer.placed.tp_dim == IN):
        features += layer.weight.shape[IN]
    return features


def _sp_bytes_per_token(shares: Shares, forwards: int) -> int:
    dims = shares.dims
    itemsize = shares.compute_itemsize
    sp = shares.length_shards
    query_width = dims.heads * dims.head_dim // shares.head_shards
    key_value_width = 2 * dims.kv_heads * dims.head_dim // shares.head_shards
    in_a_block = (2 * query_width + key_value_width) * itemsize * _remote_fraction(sp) * (forwards + 1)
    if shares.job.options.sp_method == "ring" and sp > 1:
        in_a_block += key_value_width * (itemsize * (sp - 1) * (forwards + 1) + 4 * sp)
    return round(in_a_block * shares.depth)


def _ep_bytes_per_token(shares: Shares, forwards: int) -> int:
    dims = shares.dims
    ep = shares.expert_shards
    copies = dims.experts_per_token * _remote_fraction(ep) if shares.is_torch else ep - 1
    expert_layers = max((layer.per_block for layer in shares.layers if layer.weight.grouped), default=0)
    in_a_block = 2 * (forwards + 1) * copies * dims.width * shares.compute_itemsize * expert_layers
    return round(in_a_block * shares.depth)
