"""The bytes of parameters, gradients and optimizer state on the fullest device. These are exact."""

from meshwright.interfaces import Optimizer
from meshwright_sharding.planner.shares import Shares
from meshwright_sharding.strategies.fully_sharded import is_managed


def state_bytes(shares: Shares, optimizer: Optimizer) -> tuple[dict[str, int], int]:
    """By kind, and how much more is offloaded to the host. An optimizer's step counters are left out."""
    job = shares.job
    found = dict.fromkeys(("parameters", "gradients", "optimizer"), 0)
    offloaded = 0
    for share in shares.parameters:
        held = {"parameters": share.kept * share.size}
        if share.part.trainable:
            # ZeRO-1 adds up whole gradients. In PyTorch, FSDP2 holds those, and they count as buffers.
            gradients = share.used if job.options.zero == 1 and not shares.is_torch else share.kept
            held |= {"gradients": gradients * share.size, "optimizer": optimizer.state_bytes(share.shape, share.size)}
        for kind, size in held.items():
            if job.options.offload and is_managed(job, share.spec):
                offloaded += size * share.count
            else:
                found[kind] += size * share.count
    return found, offloaded
