"""Data parallelism: replicas of a parameter average their gradients."""

from meshwright import UsageError
from meshwright_sharding.strategies import Job, Work

#: The axes along which devices see different tokens.
DATA_AXES = ("dp", "fsdp", "ep", "sp")


def average_gradients(job: Job) -> Work:
    """All-reduce the gradient of every parameter that FSDP2 does not manage. So it serves the other strategies too."""
    if job.framework == "torch":
        _check_embeddings(job)
    return job.only_in_torch(_apply)


def _check_embeddings(job: Job) -> None:
    for path, module in job.inventory.embeddings.items():
        for option in ("sparse", "max_norm"):
            if getattr(module, option, None):
                raise UsageError(
                    f"The embedding {path} has {option} set, which would not be the same on a mesh. Remove it."
                )


def _apply(job: Job) -> None:
    from . import torch

    torch.apply(job)
