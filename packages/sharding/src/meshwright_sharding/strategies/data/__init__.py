"""Data parallelism: replicas of a parameter average their gradients."""

from meshwright import UsageError
from meshwright.modules import walk
from meshwright_sharding.strategies import Job, Work

#: The axes along which devices see different tokens.
DATA_AXES = ("dp", "fsdp", "ep", "sp")


def average_gradients(job: Job) -> Work:
    """Of every parameter that FSDP2 does not manage, so it serves the other strategies too."""
    for path, module in walk(job.model) if job.framework == "torch" else ():
        for option in ("sparse", "max_norm") if hasattr(module, "num_embeddings") else ():
            if getattr(module, option, None):
                raise UsageError(
                    f"The embedding {path} has {option} set, which would not be the same on a mesh. Remove it."
                )
    return job.in_torch(__name__, "apply")
