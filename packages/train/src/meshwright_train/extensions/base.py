"""The base classes of extensions: the callbacks that a manager runs after its steps."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from meshwright_train.triggers import When
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_MAX_WAITING_STEPS = 256


class Extension:
    """A callback that a `Manager` runs after its steps. Override what you need.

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
        """Called before the first step, and after a snapshot has been restored.

        Args:
            manager: The loop's manager.
        """

    def __call__(self, manager: "Manager") -> None:
        """Called after a step at which its trigger fires.

        Args:
            manager: The loop's manager, whose `values` are that step's.
        """

    def passed(self, manager: "Manager") -> None:
        """Called after a step at which its trigger does not fire.

        If a later extension then stops the run, one that runs `at_end` gets its `__call__` too.

        Args:
            manager: The loop's manager, whose `values` are that step's.
        """

    def flush(self, manager: "Manager") -> None:
        """Called before a snapshot is written, to finish what has been put off.

        Args:
            manager: The loop's manager.
        """

    def on_error(self, manager: "Manager", error: BaseException) -> None:
        """Called before `finalize`, if the loop ends with an exception.

        Args:
            manager: The loop's manager.
            error: That exception.
        """

    def finalize(self, manager: "Manager") -> None:
        """Called however the loop ends, if `initialize` has returned.

        Args:
            manager: The loop's manager.
        """

    def state_dict(self) -> dict[str, Any]:
        """The state that snapshots save for this extension."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state on a resume, before `initialize`.

        Args:
            state: What `state_dict` returned.
        """


class Reader(Extension):
    """A base for loggers: it is given each step's values in order, once they have reached the host. Override `read`.

    It waits for the device only when it is 256 steps behind.
    """

    priority = Extension.READER
    at_end = True
    first_only = True
    keys: tuple[str, ...] | None = None
    """The names that it reads, or None for all."""

    def read(self, values: Values) -> None:
        """Handle one step's values.

        Args:
            values: A mapping by name, which also has the attribute `step`.
        """
        raise NotImplementedError

    def chosen(self, values: Values) -> dict[str, Any]:
        """Select the scalars that `keys` names, or all of them.

        Args:
            values: What `read` was given.
        """
        scalars = values.scalars()
        if self.keys is None:
            return scalars
        return {key: scalars[key] for key in self.keys if key in scalars}

    def initialize(self, manager: "Manager") -> None:
        self.keys = as_names(self.keys)
        self._waiting: deque[Values] = deque()

    def __call__(self, manager: "Manager") -> None:
        self._waiting.append(manager.values)
        for key in self.keys or ():
            manager.has(key)  # So that it warns of one that no step reports.
        self.passed(manager)

    def passed(self, manager: "Manager") -> None:
        waiting = self._waiting
        while waiting and (waiting[0].is_ready() or len(waiting) > _MAX_WAITING_STEPS):
            self.read(waiting.popleft())

    def flush(self, manager: "Manager") -> None:
        while self._waiting:
            self.read(self._waiting.popleft())

    def finalize(self, manager: "Manager") -> None:
        self.flush(manager)


class Function(Extension):
    """Wraps a function as an extension. A plain function in a manager's list runs after every step.

    Args:
        function: Is called with the manager. If it has the methods `initialize`, `on_error`, `finalize`, `state_dict`
            or `load_state_dict`, they become the extension's.
        trigger: When it is called.
        priority: Its place in the order of extensions.
        name: Its key in plans and snapshots. By default, the function's name.
    """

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


def as_names(names: Any) -> Any:
    """A single name as a tuple, and anything else as it is."""
    return (names,) if isinstance(names, str) else names
