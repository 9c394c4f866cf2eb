"""Extensions that set the learning rate: of torch's optimizers, of `make_optimizer`'s, and of `inject_hyperparams`."""

import sys
from collections.abc import Callable, MutableMapping
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import Any, Literal

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright_train.extensions.base import Extension
from meshwright_train.optimizers.factory import RATE
from meshwright_train.triggers import NoImprovement, When


@dataclass(eq=False)
class Plateau(Extension):
    """Multiplies the rate by `factor`, down to `min_lr`, after `patience` reports of `key` without improvement.

    It changes every optimizer in the state, or the one under the key `optimizer`.
    """

    name = "plateau"
    key: str = "eval_loss"
    _: KW_ONLY
    factor: float = 0.1
    patience: int = 3
    mode: Literal["min", "max"] = "min"
    min_delta: float = 0.0
    min_lr: float = 0.0
    optimizer: str | None = None

    def __post_init__(self) -> None:
        if not (0 < self.factor < 1 and self.min_lr >= 0):
            raise UsageError(
                f"factor must lie between 0 and 1, and min_lr be 0 or more, not {self.factor} and {self.min_lr}."
            )
        self.trigger = NoImprovement(self.key, self.patience, mode=self.mode, min_delta=self.min_delta)

    def initialize(self, manager: Any) -> None:
        self._keys = _optimizers(manager.state, self.optimizer)

    def __call__(self, manager: Any) -> None:
        for key in self._keys:
            _change(manager.state, key, lambda rate: min(rate, max(rate * self.factor, self.min_lr)))


@dataclass(eq=False)
class Scheduler(Extension):
    """Steps a torch scheduler, or sets the rate to a function of the times that it has stepped, from 0.

    It stands still unless the optimizer has really updated since, as loss scaling and accumulation may keep it from
    doing. With `key`, it steps only when that is reported, and a torch scheduler is given the value.
    """

    name = "scheduler"
    scheduler: Any
    _: KW_ONLY
    key: str | None = None
    optimizer: str | None = None
    trigger: When = 1

    def __post_init__(self) -> None:
        self._is_function = not hasattr(self.scheduler, "step")
        self._count = 0
        if self._is_function and not callable(self.scheduler):
            raise UsageError("Scheduler takes one of torch's, or a function. In a plan, use [schedule] or plateau.")
        if not self._is_function and self.optimizer is not None:
            raise UsageError("A torch scheduler has its own optimizer, so naming one has no effect. Remove optimizer.")
        if type(self.scheduler).__name__ == "ReduceLROnPlateau" and self.key is None:
            raise UsageError('ReduceLROnPlateau needs a value to watch. Name it, as with key="eval_loss".')
        self._is_owed = False
        self._watch = None

    def initialize(self, manager: Any) -> None:
        if self._is_function:
            self._keys = _optimizers(manager.state, self.optimizer)
            first = self._keys[0]
            self._watch = _half(manager.state[first]).Watch(lambda: manager.state[first])
            self._set_rates(manager)
        else:
            self._watch = _half(self.scheduler.optimizer).Watch(lambda: self.scheduler.optimizer)

    def passed(self, manager: Any) -> None:
        assert self._watch is not None
        self._is_owed |= self._watch.has_updated()

    def __call__(self, manager: Any) -> None:
        self.passed(manager)
        value = None if self.key is None else manager.agreed(self.key)
        if not self._is_owed or (self.key is not None and value is None):
            return
        self._is_owed = False
        self._count = self._count + 1
        if self._is_function:
            self._set_rates(manager)
        else:
            self.scheduler.step(*[value] * (self.key is not None))

    def finalize(self, manager: Any) -> None:
        assert self._watch is not None
        self._watch.close()

    def state_dict(self) -> dict[str, Any]:
        own = {} if self._is_function else {"scheduler": self.scheduler.state_dict()}
        return {"count": self._count, "is_owed": self._is_owed} | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._is_owed = state["is_owed"]
        if not self._is_function:
            self.scheduler.load_state_dict(state["scheduler"])

    def _set_rates(self, manager: Any) -> None:
        for key in self._keys:
            _change(manager.state, key, lambda rate: float(self.scheduler(self._count)))


def _half(optimizer: Any) -> Any:
    """None unless its rate can be set."""
    for framework in ("torch", "jax"):
        if framework in sys.modules and (half := import_module(f"{__name__}.{framework}")).has_rate(optimizer):
            return half
    return None


def _holds_rate(x: Any) -> bool:
    return isinstance(x, dict) and isinstance(x.get(RATE), float)


def _optimizers(state: MutableMapping[str, Any], name: str | None) -> list[str]:
    keys = [key for key, x in state.items() if _holds_rate(x) or _half(x)]
    if not keys:
        raise UsageError(
            "The manager's state has no optimizer whose rate can be set. Put one there: torch's, one of "
            "make_optimizer, or in optax one made by inject_hyperparams with a constant learning_rate."
        )
    if name is not None and name not in keys:
        raise UsageError(f"The state has no optimizer {name!r} whose rate can be set. {suggest(name, keys)}")
    return keys if name is None else [name]


def _change(state: MutableMapping[str, Any], key: str, change: Callable[[float], float]) -> None:
    if _holds_rate(state[key]):
        state[key][RATE] = change(state[key][RATE])
    else:
        state[key] = _half(state[key]).change_rate(state[key], change)
