"""A progress bar on standard error, or in a notebook."""

import html
import math
import sys
import time
from collections import deque
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from meshwright.options import Names
from meshwright_train.extensions.base import Reader, as_names
from meshwright_train.values import Values, token_count

_SECONDS_BETWEEN_DRAWS = 0.2


@dataclass(eq=False)
class ProgressBar(Reader):
    """Shows the latest of the values `shown`, the speed, and the time left.

    When standard error is no terminal it is quiet, or prints a line every `piped_seconds`.
    """

    name = "progress"
    shown: Names = ("loss", "eval_loss")
    _: KW_ONLY
    piped_seconds: float | None = None

    def initialize(self, manager: Any) -> None:
        super().initialize(manager)
        self._manager = manager
        self._first = manager.step + 1
        self._latest = dict[str, Any]()
        self._recent: deque[tuple[float, float]] = deque(maxlen=20)
        self._drawn_at = -math.inf
        self._pause = _SECONDS_BETWEEN_DRAWS
        self._step = manager.step
        self._bar: Progress | None = None
        self._display: Any = None
        if hasattr(sys.modules.get("IPython") and sys.modules["IPython"].get_ipython(), "kernel"):
            self._display = import_module("IPython.display").display(self._html(""), display_id=True, raw=True)
        elif manager.console.is_interactive:
            status = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
            columns = TextColumn("step"), MofNCompleteColumn(), BarColumn(None, table_column=Column(ratio=1)), status
            self._bar = Progress(
                *columns, console=manager.console, auto_refresh=False, expand=True, redirect_stdout=sys.stdout.isatty()
            )
            self._task = self._bar.add_task("starting", total=manager.steps, completed=manager.step)
            self._bar.start()
        else:
            self._pause = math.inf if self.piped_seconds is None else self.piped_seconds

    def __call__(self, manager: Any) -> None:
        if self._pause < math.inf:
            super().__call__(manager)

    def read(self, values: Values) -> None:
        if values.step == self._first + 1:
            self._recent.clear()  # The first step also compiles.
        self._recent.append((values["seconds"], token_count(values)))
        self._latest.update((key, values[key]) for key in as_names(self.shown) if key in values)
        self._step = values.step
        manager = self._manager
        if (now := time.monotonic()) - self._drawn_at >= self._pause or (
            manager.is_done and self._step == manager.step
        ):
            self._drawn_at = now
            self._draw()

    def finalize(self, manager: Any) -> None:
        try:
            self.flush(manager)
            if self._recent and (self._bar is not None or self._display is not None):
                self._draw()
        finally:
            if self._bar is not None:
                self._bar.stop()

    def _draw(self) -> None:
        seconds, tokens = (sum(column) for column in zip(*self._recent, strict=True))
        parts = [f"{key} {show(x)}" for key, x in self._latest.items() if isinstance(x, int | float | str)]
        speed = (tokens or len(self._recent)) / max(seconds, 1e-9)
        parts.append(f"{speed:,.{0 if speed >= 100 else 1 if speed >= 1 else 3}f} {'tokens' if tokens else 'steps'}/s")
        if (total := self._manager.steps) is not None:
            parts.append(f"{timedelta(seconds=round((total - self._step) * seconds / len(self._recent)))} left")
        status = "  ".join(parts)
        if self._bar is not None:
            self._bar.update(self._task, completed=self._step, description=status, refresh=True)
        elif self._display is not None:
            self._display.update(self._html(status), raw=True)
        else:
            self._manager.console.print(f"{self._count()}  {status}")

    def _count(self) -> str:
        return f"step {self._step}/{self._manager.steps or '?'}"

    def _html(self, status: str) -> dict[str, str]:
        text = f"{self._count()}  {status}"
        total = self._manager.steps
        share = f' value="{self._step}" max="{total}"' if total else ""
        return {"text/plain": text, "text/html": f"<progress{share}></progress> <samp>{html.escape(text)}</samp>"}


def show(value: Any) -> str:
    """
    >>> [show(x) for x in (2.65301, 0.0002, 12345.6, 7, None)]
    ['2.6530', '2.000e-04', '12,346', '7', '']
    """
    if not isinstance(value, float):
        return "" if value is None else f"{value:,}" if type(value) is int and value >= 10**4 else str(value)
    size = abs(value)
    return f"{value:.4f}" if 0.01 <= size < 1000 or not size else f"{value:,.0f}" if 1 < size < 1e9 else f"{value:.3e}"
