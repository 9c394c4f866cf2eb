"""Maps a nested training state to a checkpoint's tree of nodes and its named tensors, and back."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

if TYPE_CHECKING:
    from meshwright_checkpoint.state.kinds import Branch, Holder, Kind

__all__ = ["Late", "Parts", "PerProcess"]

_T = TypeVar("_T")


@dataclass
class PerProcess(Generic[_T]):
    """Per-rank state: marks a part that differs between processes, such as a data loader. Each saves its own."""

    value: _T
    """This process's own part. A restore fills or replaces it."""


class Parts(dict[str, Any]):
    """An optional dict in the state, whose keys are optional too. What a checkpoint lacks stays as it is."""


@dataclass(frozen=True)
class Late:
    """A lazily computed dict of plain data, for values that would have to be waited for.

    Attributes:
        get: Gives the dict. It is called only if the step is written.
    """

    get: Callable[[], dict[str, Any]]


class Backend(Protocol):
    """How one framework's objects are recognised in a state."""

    def kind_of(self, x: Any) -> "Kind | None":
        """For the framework's models, optimizers and other stateful objects."""

    def pytree(self, x: Any) -> "Branch | None":
        """For a class that is registered as a pytree."""

    def generators(self) -> "dict[str, Holder]":
        """The framework's global random generators, by name."""


@cache  # It is called for many parts of a state at every step.
def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def backends_in_use() -> Iterator[Backend]:
    """The backends of the frameworks that this process has imported."""
    for framework in ("torch", "jax"):
        if framework in sys.modules:
            yield backend(framework)
