"""Extensions that end a run."""

import logging
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from meshwright import MeshwrightError
from meshwright.options import Names
from meshwright_train.extensions.base import Extension, Reader
from meshwright_train.triggers import NoImprovement, When
from meshwright_train.values import Values

_log = logging.getLogger("meshwright.train")


class NotFiniteError(MeshwrightError):
    """The weights may be spoilt, so no snapshot is saved after it."""


class Stop(Extension):
    """Makes the step at which its trigger fires the last, also for a run that resumes there."""

    name = "stop"
    priority = Extension.EDITOR - 50

    def __init__(self, trigger: When) -> None:
        self.trigger = trigger
        self._has_fired = False

    def initialize(self, manager: Any) -> None:
        if self._has_fired:
            self(manager)

    def __call__(self, manager: Any) -> None:
        self._has_fired = True
        if not (manager.is_done or manager.process_group.rank):
            _log.info("%s ends the run after step %d.", self.name, manager.step)
        manager.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"has_fired": self._has_fired}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_fired = state["has_fired"]


class EarlyStopping(Stop):
    """Ends the run after `patience` reports of `key` in a row that do not beat the best by more than `min_delta`."""

    name = "early_stopping"

    def __init__(
        self, key: str = "eval_loss", patience: int = 3, *, mode: Literal["min", "max"] = "min", min_delta: float = 0.0
    ) -> None:
        super().__init__(NoImprovement(key, patience, mode=mode, min_delta=min_delta))


@dataclass(eq=False)
class StopOnNonFinite(Reader):
    """Raises when one of `keys` is NaN or infinite, but in a step that reports `skipped`. No snapshot has that step."""

    name = "stop_on_non_finite"
    priority = Extension.READER - 20
    first_only = False
    keys: Names = ("loss",)
    _: KW_ONLY
    trigger: When = 1

    def read(self, values: Values) -> None:
        for key in self.keys:
            x = values.get(key)
            is_bad = (
                not math.isfinite(x) if type(x) is float else isinstance(x, np.ndarray) and not np.isfinite(x).all()
            )
            if is_bad and not values.get("skipped"):
                self._waiting.clear()
                raise NotFiniteError(
                    f"{key} is not finite at step {values.step}, so the run stops. Lower the learning rate, or check "
                    "that step's batch."
                )
