"""Profiling a loop: a trace, a summary of where its time goes, and the frameworks' own profilers."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from meshwright import UsageError
from meshwright_train import tracing
from meshwright_train.extensions.base import Extension
from meshwright_train.extensions.devices import backend_for
from meshwright_train.triggers import When, check_amount

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager


@dataclass(eq=False)
class Trace(Extension):
    """Appends every rank's steps, extensions and `span`s to a Chrome trace.

    Args:
        file: Relative to the manager's `out`. It must be on a disk.
    """

    name = "trace"
    priority = Extension.SNAPSHOT - 10
    trigger = None
    file: str = "trace.json"

    def initialize(self, manager: "Manager") -> None:
        self._tracer = tracing.Tracer(manager.place(self.file, local=True))
        self._tracer.__enter__()

    def __call__(self, manager: "Manager") -> None:
        self._tracer.flush()

    def finalize(self, manager: "Manager") -> None:
        self._tracer.__exit__()


@dataclass(eq=False)
class ProfileSummary(Extension):
    """Reports each span's mean seconds since it last fired, as time/NAME, and prints the run's totals at its end.

    Args:
        trigger: When it reports. It also does at the last step.
    """

    name = "profile_summary"
    priority = Extension.WRITER - 10
    at_end = True
    first_only = True
    trigger: When = 100

    def __post_init__(self) -> None:
        #: Since it last fired, and over the whole run: each span's calls and seconds.
        self._totals: dict[str, dict[str, list[float]]] = {"recent": {}, "whole": {}}
        self._lock = threading.Lock()

    def initialize(self, manager: "Manager") -> None:
        tracing.listeners.append(self._add_span)

    def __call__(self, manager: "Manager") -> None:
        with self._lock:
            recent = self._totals["recent"]
            self._totals["recent"] = {}
        manager.report({f"time/{name}": seconds / calls for name, (calls, seconds) in recent.items()})

    def finalize(self, manager: "Manager") -> None:
        tracing.listeners.remove(self._add_span)
        columns = [Column(title, justify="right") for title in ("Calls", "Seconds", "Mean ms", "Of the run")]
        table = Table("Span", *columns, box=box.SIMPLE_HEAD)
        elapsed = manager.elapsed_seconds
        seconds_by_span = {name: seconds for name, (_, seconds) in self._totals["whole"].items()}
        for name in sorted(seconds_by_span, key=lambda name: -seconds_by_span[name]):
            calls, seconds = self._totals["whole"][name]
            mean_ms = 1e3 * seconds / calls
            table.add_row(Text(name), f"{calls:,}", f"{seconds:.3f}", f"{mean_ms:.3f}", f"{seconds / elapsed:.1%}")
        manager.console.print(table)

    def state_dict(self) -> dict[str, Any]:
        state = {}
        with self._lock:
            for period, totals in self._totals.items():
                state[period] = {name: list(pair) for name, pair in totals.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = state

    def _add_span(self, name: str, start: float, end: float, arguments: Any) -> None:
        with self._lock:
            for totals in self._totals.values():
                calls, seconds = totals.get(name, (0, 0.0))
                totals[name] = [calls + 1, seconds + end - start]


@dataclass(eq=False, kw_only=True)
class Profiler(Extension):
    """Runs torch's or JAX's profiler for a few steps. It sees the devices, and the spans.

    Args:
        first: The first step that is profiled, from 1.
        steps: How many are.
        folder: Where the traces go, relative to the manager's `out`. It must be on a disk.
    """

    name = "profiler"
    priority = Extension.SNAPSHOT - 10
    first: int = 5
    steps: int = 3
    folder: str = "profile"

    def __post_init__(self) -> None:
        check_amount("first", self.first)
        check_amount("steps", self.steps)
        self._last = self.first + self.steps - 1
        self._session: ExitStack | None = None

    def initialize(self, manager: "Manager") -> None:
        if manager.steps is not None and manager.steps < self.first:
            raise UsageError(f"The profiler starts at step {self.first}, and the run has {manager.steps}. Lower first.")
        self._folder = manager.place(self.folder, local=True)
        self._backend = backend_for(manager)
        self(manager)

    def __call__(self, manager: "Manager") -> None:
        next_step = manager.step + 1
        if manager.is_done or not self.first <= next_step <= self._last:
            self.finalize(manager)
        elif self._session is None:
            self._start(f"rank-{manager.process_group.rank}-step-{next_step}")

    def finalize(self, manager: "Manager") -> None:
        session = self._session
        self._session = None
        if session is not None:
            session.close()

    def _start(self, trace_name: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._session = ExitStack()
        self._session.enter_context(self._backend.profile(self._folder, trace_name))
        tracing.annotators.append(self._backend.annotate)
        self._session.callback(tracing.annotators.remove, self._backend.annotate)
