"""Typed keys for what `prepare` records on a module."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

__all__ = ["FUSED_LINEAR", "INT16", "Key", "remove_keys"]

_T = TypeVar("_T")
_PREFIX = "meshwright_"


@dataclass(frozen=True)
class Key(Generic[_T]):
    """The value is an attribute of the module, so it follows copies, and NNX's `split` and `merge`.

    Attributes:
        name: Unique among all plugins' keys.

    >>> from types import SimpleNamespace
    >>> RANK, module = Key[int]("rank"), SimpleNamespace()
    >>> RANK.set(module, 8)
    >>> RANK.get(module), RANK.get(SimpleNamespace())
    (8, None)
    """

    name: str

    def get(self, module: Any) -> _T | None:
        """The module's value, or None if it has none.

        Args:
            module: A torch or NNX module. A wrapper that forwards attributes gives that of what it wraps.
        """
        value: _T | None = getattr(module, _PREFIX + self.name, None)
        return value

    def own(self, module: Any) -> _T | None:
        """As `get`, but never the value of a module that this one wraps.

        Args:
            module: A torch or NNX module.
        """
        value: _T | None = vars(module).get(_PREFIX + self.name)
        return value

    def of(self, module: Any) -> _T:
        """The value of a module that must have one.

        Args:
            module: A torch or NNX module.
        """
        value: _T = getattr(module, _PREFIX + self.name)
        return value

    def set(self, module: Any, value: _T) -> None:
        """Record a value.

        Args:
            module: A torch or NNX module.
            value: In NNX, it must be hashable, and hold no arrays.
        """
        setattr(module, _PREFIX + self.name, value)


#: On a model, that a kernel of `fused_linear` serves its linear layers.
FUSED_LINEAR = Key[bool]("fused_linear")
#: On a frozen linear layer, that its matmuls may be in 16-bit integers. On a model, that its head's may be.
INT16 = Key[bool]("int16")


def remove_keys(module: Any) -> None:
    """Remove the values of all keys from one module.

    Args:
        module: A torch or NNX module.
    """
    for name in [name for name in vars(module) if name.startswith(_PREFIX)]:
        delattr(module, name)
