"""What the trackers share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from meshwright.options import Names
from meshwright_train.extensions.base import Reader
from meshwright_train.triggers import When
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

#: The seconds that a run waits for a service at its end.
FINAL_TIMEOUT = 60.0
#: Of the experiment or the project, if the user names none.
DEFAULT_PROJECT = "meshwright"


@dataclass(eq=False, kw_only=True)
class Tracker(Reader):
    """A reader that logs only numbers."""

    keys: Names | None = None
    trigger: When = 1

    def numbers(self, values: Values) -> dict[str, float]:
        return {key: float(value) for key, value in self.chosen(values).items() if isinstance(value, int | float)}


class ServiceTracker(Tracker):
    """A tracker whose service has an id for this run, which snapshots save."""

    run_id: str | None = None
    has_failed = False

    def on_error(self, manager: "Manager", error: BaseException) -> None:
        self.has_failed = True

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]
