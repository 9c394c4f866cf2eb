"""The metrics that one step has reported. They are copied to the host asynchronously, and only reading one waits."""

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from meshwright import UsageError
from meshwright.arrays import framework_of, is_array

_PLAIN_TYPES = {float, int, bool, str, type(None)}
#: By a value's type, what starts its transfer to the host. A type is added when it is first reported.
_TRANSFERS: dict[type, Callable[[Any], Any]] = {}


class Backend(Protocol):
    """How a framework's arrays reach the host."""

    def start_transfer(self, x: Any, /) -> Any:
        """The value if it is on the host already. Otherwise its type is `PendingValue`."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


@dataclass(slots=True)
class PendingValue:
    """A value on its way from a device to the host.

    Attributes:
        is_ready: Says whether `wait` would return at once.
        wait: Blocks until the value is there, and returns it.
        is_shared: Whether it is a single array that all processes see, and not this process's own.
    """

    is_ready: Callable[[], bool]
    wait: Callable[[], Any]
    is_shared: bool = False


class Values(MutableMapping[str, Any]):
    """A step's metrics by name: numbers, text, or NumPy arrays of samples. Names that start with _ are not written.

    Attributes:
        step: The step's number, from 1.
        shared: The names of the values that are a single array for all processes.
    """

    __slots__ = ("_items", "_pending", "shared", "step")

    def __init__(self, step: int) -> None:
        self.step = step
        self._items: dict[str, Any] = {}
        self._pending: dict[str, PendingValue] = {}
        self.shared: set[str] = set()

    def __setitem__(self, name: str, value: Any) -> None:
        if type(value) not in _PLAIN_TYPES and type(value) is not PendingValue:
            start_transfer = _TRANSFERS.get(type(value)) or _find_transfer(name, value)
            value = start_transfer(value)
        if type(value) is PendingValue:
            self._pending[name] = value
            if value.is_shared:
                self.shared.add(name)
        elif self._pending:
            self._pending.pop(name, None)
        self._items[name] = value

    def __getitem__(self, name: str) -> Any:
        if name in self._pending:
            self._wait_for(name)
        return self._items[name]

    def __delitem__(self, name: str) -> None:
        del self._items[name]
        self._pending.pop(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def is_ready(self) -> bool:
        """Whether all can be read without waiting."""
        return not self._pending or all(value.is_ready() for value in self._pending.values())

    def only(self, *names: str | None) -> "Values":
        """A copy with only these names, as far as they were reported. It does not wait."""
        copy = Values(self.step)
        copy._items = {name: value for name, value in self._items.items() if name in names}
        copy._pending = {name: value for name, value in self._pending.items() if name in names}
        copy.shared = self.shared.copy()
        return copy

    def scalars(self) -> dict[str, Any]:
        """The values that logs write: all but arrays, and names that start with _. It waits for all."""
        for name in tuple(self._pending):
            if name in self._pending:  # A save on another thread may have read it meanwhile.
                self._wait_for(name)
        return {name: value for name, value in self._items.items() if type(value) in _PLAIN_TYPES and name[:1] != "_"}

    def _wait_for(self, name: str) -> None:
        self._items[name] = as_host_value(self._pending[name].wait())
        del self._pending[name]


def as_host_value(x: Any) -> Any:
    """A Python number, or an array of samples in float64."""
    array = np.asarray(x)
    if array.dtype.kind in "cOSU":  # Complex numbers, objects, bytes and text.
        raise UsageError(f"Only real numbers can be reported, and not {array.dtype}.")
    return array.item() if array.ndim == 0 else array.astype(np.float64)


def token_count(values: Values) -> float:
    """All tokens that the step worked on. `_tokens` is for a loop whose `tokens` counts only the targets."""
    name = "_tokens" if "_tokens" in values else "tokens"
    count = values[name] if name in values else 0  # noqa: SIM401  `get` would raise and catch, which is slower.
    return count if isinstance(count, int | float) else 0


def _find_transfer(name: str, value: Any) -> Callable[[Any], Any]:
    if not (is_array(value) or isinstance(value, list | tuple | int | float)):
        raise UsageError(f"{name} is a {type(value).__name__}, which cannot be reported. Give a number or an array.")
    framework = framework_of(value) if is_array(value) else "numpy"
    start_transfer = as_host_value if framework == "numpy" else backend(framework).start_transfer
    _TRANSFERS[type(value)] = start_transfer
    return start_transfer
