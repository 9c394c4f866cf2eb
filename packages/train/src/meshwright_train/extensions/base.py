"""What a manager runs after its steps."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from meshwright_train.triggers import When
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_MOST_WAITING = 256


class Extension:
    """What a `Manager` runs after its steps. Override what you need.

    The highest `priority` runs first, and equal ones in the order given: `WRITER` is for those that report values,
    `EDITOR` for those that change them, `READER` for those that write them out, and `SNAPSHOT` comes last.
    """

    WRITER = 300
    EDITOR = 200
    READER = 100
    SNAPSHOT = 0

    name: str = ""
    """Its key in plans and snapshots. By default, the class's name."""
    priority: int = EDITOR
    """Its place in the order."""
    trigger: When = 1
    """When it is called."""
    at_end: bool = False
    """Whether it is also called at the last step."""
    first_only: bool = False
    """Whether it runs only in rank 0."""

    def initialize(self, manager: "Manager") -> None:
        """Before the first step, and after a snapshot has been restored."""

    def __call__(self, manager: "Manager") -> None:
        """After a step at which its trigger fires."""

    def passed(self, manager: "Manager") -> None:
        """After each other step. If a later extension then stops the run, one that runs `at_end` is called too."""

    def flush(self, manager: "Manager") -> None:
        """Before a snapshot is written: finish what has been put off."""

    def on_error(self, manager: "Manager", error: BaseException) -> None:
        """Before `finalize`, if the loop ends with an exception."""

    def finalize(self, manager: "Manager") -> None:
        """However the loop ends, if `initialize` has returned."""

    def state_dict(self) -> dict[str, Any]:
        """Its part of a snapshot."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take that part back, before `initialize`."""


class Reader(Extension):
    """An extension that is given each step's values in order, once they have reached the host. Override `read`.

    It waits for the device only when it is 256 steps behind.
    """

    priority = Extension.READER
    at_end = True
    first_only = True
    keys: tuple[str, ...] | None = None
    """The names that it reads, or None for all."""

    def read(self, values: Values) -> None:
        """Take one step's values: a mapping by name, which also has the `step`."""
        raise NotImplementedError

    def chosen(self, values: Values) -> dict[str, Any]:
        """The scalars among its keys."""
        found = values.scalars()
        return found if self.keys is None else {key: found[key] for key in self.keys if key in found}

    def initialize(self, manager: "Manager") -> None:
        self.keys = as_names(self.keys)
        self._waiting: deque[Values] = deque()

    def __call__(self, manager: "Manager") -> None:
        self._waiting.append(manager.values)
        for key in self.keys or ():
            manager.has(key)
        self.passed(manager)

    def passed(self, manager: "Manager") -> None:
        waiting = self._waiting
        while waiting and (waiting[0].is_ready() or len(waiting) > _MOST_WAITING):
            self.read(waiting.popleft())

    def flush(self, manager: "Manager") -> None:
        while self._waiting:
            self.read(self._waiting.popleft())

    def finalize(self, manager: "Manager") -> None:
        self.flush(manager)


def as_names(names: Any) -> Any:
    return (names,) if isinstance(names, str) else names


class Function(Extension):
    """A function of the manager as an extension. A plain one in a manager's list runs after every step."""

    def __init__(
        self,
        function: Callable[["Manager"], Any],
        trigger: When = 1,
        *,
        priority: int = Extension.EDITOR,
        name: str = "",
    ) -> None:
        self._function = function
        self.trigger = trigger
        self.priority = priority
        self.name = name or getattr(function, "__name__", type(function).__name__)
        for method in ("initialize", "on_error", "finalize", "state_dict", "load_state_dict"):
            if hasattr(function, method):
                setattr(self, method, getattr(function, method))

    def __call__(self, manager: "Manager") -> None:
        self._function(manager)
