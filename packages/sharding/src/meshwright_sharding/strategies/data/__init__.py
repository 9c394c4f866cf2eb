"""Data parallelism: replicas of a parameter average their gradients."""

from meshwright_sharding.strategies import Job, Work

#: The axes along which devices see different tokens.
DATA_AXES = ("dp", "fsdp", "ep", "sp")


def average_gradients(job: Job) -> Work:
    """Of every parameter that FSDP2 does not manage, so it serves the other strategies too."""
    return job.in_torch(__name__, "apply")
