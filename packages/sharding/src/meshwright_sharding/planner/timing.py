"""A rough time for one optimizer step, good enough to rank settings."""

from meshwright_sharding.mesh.sizes import across_granules
from meshwright_sharding.planner.hardware import Hardware
from meshwright_sharding.planner.shares import Shares

# The share of the data sheet's rate that a step reaches, and the tokens at which products reach half of that.
_UTILISATION = 0.45
_HALF_RATE_TOKENS = 256
# The share of the shorter of computing and overlapped traffic that is not hidden behind the other.
_EXPOSED = 0.1


def step_seconds(
    shares: Shares,
    hardware: Hardware,
    granules: int,
    tokens: int,
    micro_batches: int,
    remat: str,
    traffic: dict[str, int],
) -> float:
    """`tokens` is a device's in one micro-batch, and `traffic` the bytes that it sends along each axis."""
    flops = _flops_per_token(shares, remat) * (tokens + _HALF_RATE_TOKENS) * micro_batches
    across = across_granules(shares.sizes, granules, shares.job.mesh.dcn)
    waits = {
        # Across hosts, the devices of a host share the work of what goes between them.
        axis: count / hardware.fast_link
        + (across[axis] > 1) * count * across[axis] / shares.sizes[axis] / hardware.slow_link
        for axis, count in traffic.items()
    }
    # Weights and gradients travel while other blocks compute.
    hidden = waits.pop("dp", 0) + waits.pop("fsdp", 0)
    computing = flops / (hardware.rate * _UTILISATION)
    return max(computing, hidden) + _EXPOSED * min(computing, hidden) + sum(waits.values())


def _flops_per_token(shares: Shares, remat: str) -> float:
    """On one device. A weight that trains takes part in three products, and a frozen one in two."""
    facts = shares.facts
    in_a_block = 0.0
    for layer in shares.layers:
        passes = 2 + layer.weight.parts[0].trainable + (remat == "full")
        in_a_block += layer.per_block * layer.inputs * layer.outputs * layer.rows * passes
    # Causal attention is half of 2 products forward and 5 backward. A ring takes the forward pass again.
    attention_passes = 3.5 + (remat in ("full", "dots_no_batch")) + (shares.length_shards > 1)
    in_a_block += facts.heads * facts.head_dim // shares.head_shards * shares.job.plan.data.seq_len * attention_passes
    return float(2 * (in_a_block * facts.depth + 3 * shares.head.used))
