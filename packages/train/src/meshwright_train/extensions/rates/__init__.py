"""Extensions that set the learning rate: of torch's optimizers, of `make_optimizer`'s, and of `inject_hyperparams`."""

import sys
from collections.abc import Callable, MutableMapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright_train.extensions.base import Extension
from meshwright_train.optimizers.factory import LEARNING_RATE
from meshwright_train.triggers import NoImprovement, When

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager


class Watcher(Protocol):
    """Tells an optimizer's real updates from the steps that loss scaling skips, or that only accumulate."""

    def has_updated(self) -> bool:
        """Whether there was one since it was last asked."""

    def close(self) -> None: ...


class Backend(Protocol):
    """How the learning rate of a framework's optimizers is set."""

    def has_rate(self, optimizer: Any, /) -> bool:
        """Whether this is an optimizer whose rate can be set."""

    def change_rate(self, optimizer: Any, change: Callable[[float], float], /) -> Any:
        """Map each rate through `change`. Returns the optimizer, or in optax its new state."""

    @property
    def UpdateWatcher(self) -> Callable[[Callable[[], Any]], Watcher]:
        """Takes a function that gives the optimizer, since an optax state is replaced at each step."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


@dataclass(eq=False)
class Plateau(Extension):
    """Reduces the learning rate when a metric has stopped improving, like torch's `ReduceLROnPlateau`.

    Args:
        key: The name of the reported value.
        factor: Multiplies the rate.
        patience: How many reports in a row must fail to beat the best.
        mode: Whether the least or the greatest value is the best. By default, as in `triggers.NoImprovement`.
        min_delta: A value beats the best only by more than this.
        min_lr: The rate is not reduced below this.
        optimizer: The key in the state of the optimizer to change. By default, all are changed.
    """

    name = "plateau"
    key: str = "eval_loss"
    _: KW_ONLY
    factor: float = 0.1
    patience: int = 3
    mode: Literal["min", "max"] | None = None
    min_delta: float = 0.0
    min_lr: float = 0.0
    optimizer: str | None = None

    def __post_init__(self) -> None:
        if not (0 < self.factor < 1 and self.min_lr >= 0):
            raise UsageError(
                f"factor must lie between 0 and 1, and min_lr be 0 or more, not {self.factor} and {self.min_lr}."
            )
        self.trigger = NoImprovement(self.key, self.patience, mode=self.mode, min_delta=self.min_delta)

    def initialize(self, manager: "Manager") -> None:
        self._optimizer_keys = _optimizer_keys(manager.state, self.optimizer)

    def __call__(self, manager: "Manager") -> None:
        for key in self._optimizer_keys:
            _change_rate(manager.state, key, self._reduce)

    def _reduce(self, rate: float) -> float:
        """A rate that is below `min_lr` already is not raised to it."""
        return min(rate, max(rate * self.factor, self.min_lr))


@dataclass(eq=False)
class Scheduler(Extension):
    """Steps a learning-rate scheduler.

    It stands still unless the optimizer has really updated since, which loss scaling and gradient accumulation may
    keep it from doing.

    Args:
        scheduler: One of torch's, or a function from the times that it has stepped, from 0, to the rate.
        key: The name of a reported value. It then steps only when that is reported, and a torch scheduler is given
            the value.
        optimizer: For a function, the key in the state of the optimizer to change. By default, all are changed.
        trigger: When it steps.
    """

    name = "scheduler"
    scheduler: Any
    _: KW_ONLY
    key: str | None = None
    optimizer: str | None = None
    trigger: When = 1

    def __post_init__(self) -> None:
        self._is_function = not hasattr(self.scheduler, "step")
        if self._is_function and not callable(self.scheduler):
            raise UsageError("Scheduler takes one of torch's, or a function. In a plan, use [schedule] or plateau.")
        if not self._is_function and self.optimizer is not None:
            raise UsageError("A torch scheduler has its own optimizer, so naming one has no effect. Remove optimizer.")
        if type(self.scheduler).__name__ == "ReduceLROnPlateau" and self.key is None:
            raise UsageError('ReduceLROnPlateau needs a value to watch. Name it, as with key="eval_loss".')
        self._count = 0
        #: Whether the optimizer has updated since the scheduler last stepped.
        self._is_owed = False

    def initialize(self, manager: "Manager") -> None:
        if self._is_function:
            self._optimizer_keys = _optimizer_keys(manager.state, self.optimizer)
            first_key = self._optimizer_keys[0]
            self._watcher = _watch_updates(lambda: manager.state[first_key])
            self._set_rates(manager)
        else:
            self._watcher = _watch_updates(lambda: self.scheduler.optimizer)

    def passed(self, manager: "Manager") -> None:
        if self._watcher.has_updated():
            self._is_owed = True

    def __call__(self, manager: "Manager") -> None:
        self.passed(manager)
        metric = None if self.key is None else manager.agreed(self.key)
        lacks_metric = self.key is not None and metric is None
        if lacks_metric or not self._is_owed:
            return
        self._is_owed = False
        self._count += 1
        if self._is_function:
            self._set_rates(manager)
        elif self.key is None:
            self.scheduler.step()
        else:
            self.scheduler.step(metric)

    def finalize(self, manager: "Manager") -> None:
        self._watcher.close()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"count": self._count, "is_owed": self._is_owed}
        if not self._is_function:
            state["scheduler"] = self.scheduler.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._is_owed = state["is_owed"]
        if not self._is_function:
            self.scheduler.load_state_dict(state["scheduler"])

    def _set_rates(self, manager: "Manager") -> None:
        for key in self._optimizer_keys:
            _change_rate(manager.state, key, lambda rate: float(self.scheduler(self._count)))


def _backend_of(optimizer: Any) -> Backend | None:
    """None unless it is an optimizer whose rate can be set. No framework is imported to find out."""
    for framework in ("torch", "jax"):
        if framework in sys.modules and backend(framework).has_rate(optimizer):
            return backend(framework)
    return None


def _watch_updates(get_optimizer: Callable[[], Any]) -> Watcher:
    optimizer_backend = _backend_of(get_optimizer())
    assert optimizer_backend is not None
    return optimizer_backend.UpdateWatcher(get_optimizer)


def _is_dict_with_rate(value: Any) -> bool:
    """`meshwright train` keeps its rate in a plain dict."""
    return isinstance(value, dict) and isinstance(value.get(LEARNING_RATE), float)


def _optimizer_keys(state: MutableMapping[str, Any], name: str | None) -> list[str]:
    """The keys in the state of all that has a rate, or only `name`."""
    keys = [key for key, value in state.items() if _is_dict_with_rate(value) or _backend_of(value) is not None]
    if not keys:
        raise UsageError(
            "The manager's state has no optimizer whose rate can be set. Put one there: torch's, one of "
            "make_optimizer, or in optax one made by inject_hyperparams with a constant learning_rate."
        )
    if name is None:
        return keys
    if name not in keys:
        raise UsageError(f"The state has no optimizer {name!r} whose rate can be set. {suggest(name, keys)}")
    return [name]


def _change_rate(state: MutableMapping[str, Any], key: str, change: Callable[[float], float]) -> None:
    optimizer = state[key]
    if _is_dict_with_rate(optimizer):
        optimizer[LEARNING_RATE] = change(optimizer[LEARNING_RATE])
        return
    optimizer_backend = _backend_of(optimizer)
    assert optimizer_backend is not None
    state[key] = optimizer_backend.change_rate(optimizer, change)
