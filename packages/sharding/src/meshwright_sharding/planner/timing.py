"""A rough time for one optimizer step, good enough to rank settings."""

from meshwright_sharding.mesh.sizes import across_granules
from meshwright_sharding.planner.hardware import Hardware
from meshwright_sharding.planner.pipelining import Pipelining
from meshwright_sharding.planner.shares import Shares

# The part of the data sheet's rate that a step reaches.
_UTILISATION = 0.45
# The tokens at which matmuls reach half of that.
_HALF_RATE_TOKENS = 256
# The part of the shorter of computation and overlapped communication that is not hidden behind the other.
_EXPOSED = 0.1
# Bytes/s between a device and its host, and between that and an NVMe disk.
_HOST_LINK = 25e9
_DISK_RATE = 3e9


def step_seconds(
    shares: Shares,
    hardware: Hardware,
    granules: int,
    tokens: int,
    micro_batches: int,
    remat: str,
    traffic: dict[str, int],
    pipelining: Pipelining,
) -> float:
    """`tokens` is a device's in one micro-batch, and `traffic` the bytes that it sends along each axis."""
    flops = _flops_per_token(shares, remat) * (tokens + _HALF_RATE_TOKENS / pipelining.at_a_time) * micro_batches
    computing = flops / (hardware.rate * _UTILISATION)
    communicating = _seconds_by_axis(shares, hardware, granules, traffic)
    # Weights and gradients travel while other blocks compute.
    overlapped = communicating.pop("dp", 0) + communicating.pop("fsdp", 0)
    busy = max(computing, overlapped) + _EXPOSED * min(computing, overlapped) + sum(communicating.values())
    return busy / (1 - pipelining.idle_share)


def offload_seconds(shares: Shares, activations: int, state: int, micro_batches: int) -> float:
    """The time in which offloaded bytes go to the host and back, or to its disk."""
    state_rate = _HOST_LINK if shares.job.options.offload_folder is None else _DISK_RATE
    weights = sum(
        shard.stored_numel * shard.itemsize * shard.count for shard in filter(shares.is_offloaded, shares.parameters)
    )
    return 2 * (micro_batches * (activations / _HOST_LINK + weights / state_rate) + state / state_rate)


def _seconds_by_axis(shares: Shares, hardware: Hardware, granules: int, traffic: dict[str, int]) -> dict[str, float]:
    across = across_granules(shares.sizes, granules, shares.job.mesh.dcn)
    seconds = {}
    for axis, sent in traffic.items():
        seconds[axis] = sent / hardware.fast_link
        if across[axis] > 1:  # The devices of a host share the work of what goes between hosts.
            seconds[axis] += sent * across[axis] / shares.sizes[axis] / hardware.slow_link
    return seconds


def _flops_per_token(shares: Shares, remat: str) -> float:
    """On one device. A weight that trains takes part in three matmuls, and a frozen one in two."""
    dims = shares.dims
    in_a_block = 0.0
    for layer in shares.layers:
        matmuls = 3 if layer.weight.parts[0].trainable else 2
        if remat in ("full", "offload"):
            matmuls += 1
        in_a_block += layer.per_block * layer.inputs * layer.outputs * layer.rows_per_token * matmuls
    attention_matmuls = 3.5  # Causal attention is half of 2 matmuls forward and 5 backward.
    if remat in ("full", "offload", "dots_no_batch"):
        attention_matmuls += 1
    if shares.length_shards > 1:  # Ring attention takes the forward pass again.
        attention_matmuls += 1
    query_width = dims.heads * dims.head_dim // shares.head_shards
    in_a_block += query_width * shares.job.plan.data.seq_len * attention_matmuls
    in_head = 3 * shares.head.compute_numel if shares.has_head else 0
    return float(2 * (in_a_block * shares.depth + in_head))
