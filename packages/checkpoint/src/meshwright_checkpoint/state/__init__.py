"""Relates a nested state to a checkpoint's tree of nodes and its named tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

__all__ = ["Late", "Parts", "PerProcess"]

_T = TypeVar("_T")


@dataclass
class PerProcess(Generic[_T]):
    """Marks a part of the state that differs between processes, such as a data loader. Each saves its own `value`."""

    value: _T
    """This process's own part. A restore fills or replaces it."""


class Parts(dict[str, Any]):
    """A part of the state that may come and go, as may its own keys. What a checkpoint lacks stays as it is."""


@dataclass(frozen=True)
class Late:
    """A dict of plain data that would have to be waited for. It is asked for only if the step is written."""

    get: Callable[[], dict[str, Any]]
