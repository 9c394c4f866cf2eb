"""The bytes of parameters, gradients and optimizer state on the fullest device. These are exact."""

from meshwright.interfaces import Optimizer
from meshwright_sharding.planner.shares import ParameterShard, Shares


def state_bytes(shares: Shares, optimizer: Optimizer, *, on_cpu: bool) -> tuple[dict[str, int], int]:
    """The bytes by kind, and how many more are offloaded. An optimizer's step counters are left out."""
    options = shares.job.options
    # A CPU's memory is the host's.
    offloads = options.offload_folder is not None or (options.offload and not on_cpu)
    on_device = dict.fromkeys(("parameters", "gradients", "optimizer"), 0)
    offloaded = 0
    for shard in shares.parameters:
        for kind, size in _bytes_of_one(shares, shard, optimizer).items():
            if offloads and (shares.is_offloaded(shard) or (kind == "optimizer" and not shares.is_torch)):
                offloaded += size * shard.count
            else:
                on_device[kind] += size * shard.count
    return on_device, offloaded


def _bytes_of_one(shares: Shares, shard: ParameterShard, optimizer: Optimizer) -> dict[str, int]:
    by_kind = {"parameters": shard.stored_numel * shard.itemsize}
    if shard.part.trainable:
        # ZeRO-1 accumulates unsharded gradients. In PyTorch, FSDP2 holds those, and they count as buffers.
        is_unsharded = shares.job.options.zero == 1 and not shares.is_torch
        gradient_numel = shard.compute_numel if is_unsharded else shard.stored_numel
        by_kind["gradients"] = gradient_numel * shard.itemsize
        by_kind["optimizer"] = optimizer.state_bytes(shard.shape, shard.itemsize)
    return by_kind
