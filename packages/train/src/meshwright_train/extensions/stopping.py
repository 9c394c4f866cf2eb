"""Extensions that end a run."""

import logging
import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from meshwright import MeshwrightError
from meshwright.options import Names
from meshwright_train.extensions.base import Extension, Reader
from meshwright_train.triggers import NoImprovement, When
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_log = logging.getLogger("meshwright.train")


class NotFiniteError(MeshwrightError):
    """A metric was NaN or infinite. The weights may be spoilt, so no snapshot is saved after it."""


class Stop(Extension):
    """Ends the run at a trigger, such as a time limit. A run that resumes at that step ends there too.

    Args:
        trigger: The step at which it fires is the last.
    """

    name = "stop"
    priority = Extension.EDITOR - 50

    def __init__(self, trigger: When) -> None:
        self.trigger = trigger
        self._has_fired = False

    def initialize(self, manager: "Manager") -> None:
        if self._has_fired:
            self(manager)

    def __call__(self, manager: "Manager") -> None:
        self._has_fired = True
        if not (manager.is_done or manager.process_group.rank):
            _log.info("%s ends the run after step %d.", self.name, manager.step)
        manager.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"has_fired": self._has_fired}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_fired = state["has_fired"]


class EarlyStopping(Stop):
    """Early stopping: ends the run when a metric has stopped improving.

    Args:
        key: The name of the reported value.
        patience: How many reports in a row must fail to beat the best.
        mode: Whether the least or the greatest value is the best. By default, as in `triggers.NoImprovement`.
        min_delta: A value beats the best only by more than this.
    """

    name = "early_stopping"

    def __init__(
        self,
        key: str = "eval_loss",
        patience: int = 3,
        *,
        mode: Literal["min", "max"] | None = None,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(NoImprovement(key, patience, mode=mode, min_delta=min_delta))


@dataclass(eq=False)
class StopOnNonFinite(Reader):
    """Raises when a metric is NaN or infinite, unless the step reports `skipped`. No snapshot has that step.

    Args:
        keys: The names of the reported values to check.
        trigger: The steps that are checked.
    """

    name = "stop_on_non_finite"
    priority = Extension.READER - 20
    first_only = False
    keys: Names = ("loss",)
    _: KW_ONLY
    trigger: When = 1

    def read(self, values: Values) -> None:
        for key in self.keys:
            if not _is_finite(values.get(key)) and not values.get("skipped"):
                self._waiting.clear()
                raise NotFiniteError(
                    f"{key} is not finite at step {values.step}, so the run stops. Lower the learning rate, or check "
                    "that step's batch."
                )


def _is_finite(value: Any) -> bool:
    """True also for what is no float, such as text."""
    if type(value) is float:
        return math.isfinite(value)
    if isinstance(value, np.ndarray):
        return bool(np.isfinite(value).all())
    return True
