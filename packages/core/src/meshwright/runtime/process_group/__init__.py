"""The process group of torch.distributed or jax.distributed, whether `start` made it or the user did."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from meshwright.arrays import Array

__all__ = ["ProcessGroup", "current_group"]


@dataclass(frozen=True)
class ProcessGroup:
    """A process group, with collectives for small values on the host. By default, this process alone.

    Attributes:
        rank: This process's rank.
        size: The number of processes.
        all_gather: Takes this process's NumPy vector, and stacks those of all.
    """

    rank: int = 0
    size: int = 1
    all_gather: Callable[[Array], Array] = np.atleast_2d

    def exchange(self, value: Any) -> list[Any]:
        """All-gather JSON values: every process gets the list of all, by rank.

        Args:
            value: This process's. If all are None, it costs one small collective.
        """
        data = b"" if value is None else json.dumps(value).encode()
        lengths = self.all_gather(np.array([len(data)], np.int32))
        longest = int(lengths.max())
        if not longest:
            return [None] * self.size
        padded_length = max(256, 1 << longest.bit_length())  # In a few sizes only, since JAX compiles each.
        rows = self.all_gather(np.frombuffer(bytearray(data.ljust(padded_length)), np.uint8))
        return [json.loads(row.tobytes().strip() or b"null") for row in rows]

    def broadcast(self, value: Any) -> Any:
        """Broadcast rank 0's JSON value to every process.

        Args:
            value: The value. In other ranks it is ignored.
        """
        return self.exchange(None if self.rank else value)[0]


class Backend(Protocol):
    """How a framework tells of its process group."""

    def find(self) -> ProcessGroup:
        """Its group, or this process alone if it has none."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def current_group(*frameworks: str) -> ProcessGroup:
    """The process group of the first framework that has one of several processes, or else this process alone.

    Args:
        *frameworks: Those to ask, by default "torch" and "jax". One that has not been imported is passed over.
    """
    for framework in frameworks or ("torch", "jax"):
        if framework not in sys.modules:
            continue
        group = backend(framework).find()
        if group.size > 1:
            return group
    return ProcessGroup()
