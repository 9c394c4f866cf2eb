"""What every strategy starts from: rank 0's weights in all processes, each of which keeps its shards."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from meshwright_sharding.strategies import Job


class Backend(Protocol):
    """How a framework puts a model's parameters on the mesh."""

    def check(self, job: "Job") -> None:
        """Refuse what `place` could not do, before any stage has changed the model."""

    def place(self, job: "Job") -> None:
        """Broadcast rank 0's state, and shard the parameters."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax
