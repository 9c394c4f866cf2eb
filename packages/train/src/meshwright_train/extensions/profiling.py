"""Where a loop's time goes: a trace, a summary, and the frameworks' own profilers."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from meshwright import UsageError
from meshwright_train import tracing
from meshwright_train.extensions.base import Extension
from meshwright_train.extensions.devices import half_for
from meshwright_train.triggers import When, check_amount


@dataclass(eq=False)
class Trace(Extension):
    """Appends every rank's steps, extensions and `span`s to a Chrome trace."""

    name = "trace"
    priority = Extension.SNAPSHOT - 10
    trigger = None
    file: str = "trace.json"

    def initialize(self, manager: Any) -> None:
        self._tracer = tracing.Tracer(manager.place(self.file, local=True)).__enter__()

    def __call__(self, manager: Any) -> None:
        self._tracer.flush()

    def finalize(self, manager: Any) -> None:
        self._tracer.__exit__()


@dataclass(eq=False)
class ProfileSummary(Extension):
    """Reports each span's mean seconds since it last fired, as time/NAME, and prints the run's totals at its end."""

    name = "profile_summary"
    priority = Extension.WRITER - 10
    at_end = True
    first_only = True
    trigger: When = 100

    def __post_init__(self) -> None:
        self._sums: dict[str, dict[str, list[float]]] = {"recent": {}, "whole": {}}
        self._lock = threading.Lock()

    def initialize(self, manager: Any) -> None:
        tracing.listeners.append(self._note)

    def __call__(self, manager: Any) -> None:
        with self._lock:
            recent = self._sums["recent"]
            self._sums["recent"] = {}
        manager.report({f"time/{name}": seconds / calls for name, (calls, seconds) in recent.items()})

    def finalize(self, manager: Any) -> None:
        tracing.listeners.remove(self._note)
        numbers = (Column(title, justify="right") for title in ("Calls", "Seconds", "Mean ms", "Of the run"))
        table = Table("Span", *numbers, box=box.SIMPLE_HEAD)
        elapsed = manager.elapsed_seconds
        for name, (calls, seconds) in sorted(self._sums["whole"].items(), key=lambda item: -item[1][1]):
            table.add_row(
                Text(name), f"{calls:,}", f"{seconds:.3f}", f"{1e3 * seconds / calls:.3f}", f"{seconds / elapsed:.1%}"
            )
        manager.console.print(table)

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return {part: {name: list(own) for name, own in sums.items()} for part, sums in self._sums.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = state

    def _note(self, name: str, start: float, end: float, arguments: Any) -> None:
        with self._lock:
            for sums in self._sums.values():
                calls, seconds = sums.get(name, (0, 0.0))
                sums[name] = [calls + 1, seconds + end - start]


@dataclass(eq=False, kw_only=True)
class Profiler(Extension):
    """Runs torch's or JAX's profiler for so many `steps`, from the step `first`. It sees the devices, and the spans."""

    name = "profiler"
    priority = Extension.SNAPSHOT - 10
    first: int = 5
    steps: int = 3
    folder: str = "profile"

    def __post_init__(self) -> None:
        self._last = check_amount("first", self.first) + check_amount("steps", self.steps) - 1
        self._running: ExitStack | None = None

    def initialize(self, manager: Any) -> None:
        if manager.steps is not None and manager.steps < self.first:
            raise UsageError(f"The profiler starts at step {self.first}, and the run has {manager.steps}. Lower first.")
        self._folder = manager.place(self.folder, local=True)
        self._half = half_for(manager)
        self(manager)

    def __call__(self, manager: Any) -> None:
        if not self.first <= manager.step + 1 <= self._last or manager.is_done:
            self.finalize(manager)
        elif self._running is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._running = ExitStack()
            name = f"rank-{manager.process_group.rank}-step-{manager.step + 1}"
            self._running.enter_context(self._half.profiling(self._folder, name))
            tracing.annotators.append(self._half.annotate)
            self._running.callback(tracing.annotators.remove, self._half.annotate)

    def finalize(self, manager: Any) -> None:
        running = self._running
        self._running = None
        if running is not None:
            running.close()
