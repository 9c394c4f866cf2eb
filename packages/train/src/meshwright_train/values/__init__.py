"""What one step has reported. A device's values travel to the host by themselves, and only reading one waits."""

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import framework_of, is_array


@dataclass(slots=True)
class Arriving:
    """A value on its way. One that `is_shared` is a single array, which all processes see."""

    is_ready: Callable[[], bool]
    wait: Callable[[], Any]
    is_shared: bool = False


class Values(MutableMapping[str, Any]):
    """By name, each a number, text, or a NumPy array of samples. Names that start with _ are written nowhere."""

    __slots__ = ("_arriving", "_items", "shared", "step")

    def __init__(self, step: int) -> None:
        self.step = step
        self._items: dict[str, Any] = {}
        self._arriving: dict[str, Arriving] = {}
        self.shared: set[str] = set()

    def __setitem__(self, name: str, value: Any) -> None:
        if type(value) not in _PLAIN and type(value) is not Arriving:
            value = (_HOLDERS.get(type(value)) or _holder(name, value))(value)
        if type(value) is Arriving:
            self._arriving[name] = value
            if value.is_shared:
                self.shared.add(name)
        elif self._arriving:
            self._arriving.pop(name, None)
        self._items[name] = value

    def __getitem__(self, name: str) -> Any:
        if name in self._arriving:
            self._items[name] = on_host(self._arriving[name].wait())
            del self._arriving[name]
        return self._items[name]

    def __delitem__(self, name: str) -> None:
        del self._items[name]
        self._arriving.pop(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def is_ready(self) -> bool:
        """Whether all can be read without waiting."""
        return not self._arriving or all(each.is_ready() for each in self._arriving.values())

    def only(self, *names: str | None) -> "Values":
        """A copy with those of these that it has."""
        copy = Values(self.step)
        copy._items = {name: x for name, x in self._items.items() if name in names}
        copy._arriving = {name: x for name, x in self._arriving.items() if name in names}
        copy.shared = self.shared.copy()
        return copy

    def scalars(self) -> dict[str, Any]:
        """Those that are for writing."""
        for name in tuple(self._arriving):
            self[name]
        return {name: x for name, x in self._items.items() if type(x) in _PLAIN and name[:1] != "_"}


def on_host(x: Any) -> Any:
    if (array := np.asarray(x)).dtype.kind in "cOSU":
        raise UsageError(f"Only real numbers can be reported, and not {array.dtype}.")
    return array.item() if array.ndim == 0 else array.astype(np.float64)


_PLAIN = {float, int, bool, str, type(None)}
_HOLDERS: dict[type, Callable[[Any], Any]] = {}


def _holder(name: str, value: Any) -> Callable[[Any], Any]:
    if not (is_array(value) or isinstance(value, list | tuple | int | float)):
        raise UsageError(f"{name} is a {type(value).__name__}, which cannot be reported. Give a number or an array.")
    framework = framework_of(value) if is_array(value) else "numpy"
    hold = _HOLDERS[type(value)] = on_host if framework == "numpy" else import_module(f"{__name__}.{framework}").hold
    return hold


def token_count(values: Values) -> float:
    """Of all that the step worked on. `_tokens` is for a loop whose `tokens` counts only the targets."""
    count = values["_tokens"] if "_tokens" in values else values["tokens"] if "tokens" in values else 0  # noqa: SIM401
    return count if isinstance(count, int | float) else 0
