"""Relates a nested state to a checkpoint's tree of nodes and its named tensors."""

from dataclasses import dataclass
from typing import Generic, TypeVar

_T = TypeVar("_T")


@dataclass
class PerProcess(Generic[_T]):
    """Marks a part of the state that differs between processes, such as a data loader. Each saves its own `value`."""

    value: _T
