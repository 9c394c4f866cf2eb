"""The processes that a framework has joined, whether `start` joined them or the user did."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from meshwright.arrays import Array

__all__ = ["ProcessGroup", "current_group"]


@dataclass(frozen=True)
class ProcessGroup:
    """`all_gather` stacks every process's NumPy vector."""

    rank: int = 0
    size: int = 1
    all_gather: Callable[[Array], Array] = np.atleast_2d

    def exchange(self, value: Any) -> list[Any]:
        """Every process's JSON value, by rank. If all are None, it costs one small collective."""
        data = b"" if value is None else json.dumps(value).encode()
        if not (longest := int(self.all_gather(np.array([len(data)], np.int32)).max())):
            return [None] * self.size
        room = max(256, 1 << longest.bit_length())  # In a few sizes only, since JAX compiles each.
        rows = self.all_gather(np.frombuffer(bytearray(data.ljust(room)), np.uint8))
        return [json.loads(row.tobytes().strip() or b"null") for row in rows]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's JSON value."""
        return self.exchange(None if self.rank else value)[0]


def current_group(*frameworks: str) -> ProcessGroup:
    """Of the first framework that has joined several processes. It imports none that is not in use."""
    for framework in frameworks or ("torch", "jax"):
        if framework in sys.modules and (peers := import_module(f"{__name__}.{framework}").find()).size > 1:
            found: ProcessGroup = peers
            return found
    return ProcessGroup()
