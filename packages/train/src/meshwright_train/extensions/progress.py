"""A progress bar on standard error, or in a notebook."""

import html
import math
import sys
import time
from collections import deque
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from meshwright.options import Names
from meshwright_train.extensions.base import Reader, as_names
from meshwright_train.values import Values, token_count

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_SECONDS_BETWEEN_DRAWS = 0.2
_STEPS_IN_SPEED = 20


@dataclass(eq=False)
class ProgressBar(Reader):
    """A progress bar with the latest metrics, the speed, and the time left.

    Args:
        shown: The names of the metrics to show.
        piped_seconds: When standard error is no terminal, the time between printed lines. By default it is quiet then.
    """

    name = "progress"
    shown: Names = ("loss", "eval_loss")
    _: KW_ONLY
    piped_seconds: float | None = None

    def initialize(self, manager: "Manager") -> None:
        super().initialize(manager)
        self._manager = manager
        self._first_step = manager.step + 1
        self._step = manager.step
        self._latest: dict[str, Any] = {}
        #: The seconds and the tokens of the last steps.
        self._recent: deque[tuple[float, float]] = deque(maxlen=_STEPS_IN_SPEED)
        self._drawn_at = -math.inf
        self._draw_interval = _SECONDS_BETWEEN_DRAWS
        self._bar: Progress | None = None
        self._display: Any = None
        if _in_notebook():
            self._display = import_module("IPython.display").display(self._mime_bundle(""), display_id=True, raw=True)
        elif manager.console.is_interactive:
            self._start_bar(manager)
        else:
            self._draw_interval = math.inf if self.piped_seconds is None else self.piped_seconds

    def __call__(self, manager: "Manager") -> None:
        if self._draw_interval < math.inf:
            super().__call__(manager)

    def read(self, values: Values) -> None:
        if values.step == self._first_step + 1:
            self._recent.clear()  # The first step also compiles.
        self._recent.append((values["seconds"], token_count(values)))
        for key in as_names(self.shown):
            if key in values:
                self._latest[key] = values[key]
        self._step = values.step
        now = time.monotonic()
        is_last_step = self._manager.is_done and self._step == self._manager.step
        if is_last_step or now - self._drawn_at >= self._draw_interval:
            self._drawn_at = now
            self._draw()

    def finalize(self, manager: "Manager") -> None:
        try:
            self.flush(manager)
            if self._recent and (self._bar is not None or self._display is not None):
                self._draw()
        finally:
            if self._bar is not None:
                self._bar.stop()

    def _start_bar(self, manager: "Manager") -> None:
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(None, table_column=Column(ratio=1)),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=manager.console,
            auto_refresh=False,
            expand=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("starting", total=manager.steps, completed=manager.step)
        self._bar.start()

    def _draw(self) -> None:
        status = self._status()
        if self._bar is not None:
            self._bar.update(self._task, completed=self._step, description=status, refresh=True)
        elif self._display is not None:
            self._display.update(self._mime_bundle(status), raw=True)
        else:
            self._manager.console.print(self._line(status))

    def _status(self) -> str:
        """The metrics, the speed, and the time left."""
        fields = [f"{key} {format_value(x)}" for key, x in self._latest.items() if isinstance(x, int | float | str)]
        seconds = sum(step_seconds for step_seconds, _ in self._recent)
        tokens = sum(step_tokens for _, step_tokens in self._recent)
        steps = len(self._recent)
        if tokens:
            fields.append(_format_speed(tokens, "tokens", seconds))
        else:
            fields.append(_format_speed(steps, "steps", seconds))
        if self._manager.steps is not None:
            seconds_left = round((self._manager.steps - self._step) * seconds / steps)
            fields.append(f"{timedelta(seconds=seconds_left)} left")
        return "  ".join(fields)

    def _line(self, status: str) -> str:
        return f"step {self._step}/{self._manager.steps or '?'}  {status}"

    def _mime_bundle(self, status: str) -> dict[str, str]:
        """What a notebook displays."""
        text = self._line(status)
        total = self._manager.steps
        attributes = f' value="{self._step}" max="{total}"' if total else ""
        return {"text/plain": text, "text/html": f"<progress{attributes}></progress> <samp>{html.escape(text)}</samp>"}


def format_value(value: Any) -> str:
    """A metric as short text.

    >>> [format_value(x) for x in (2.65301, 0.0002, 12345.6, 7, None)]
    ['2.6530', '2.000e-04', '12,346', '7', '']
    """
    if value is None:
        return ""
    if type(value) is int and value >= 10**4:
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    magnitude = abs(value)
    if magnitude == 0 or 0.01 <= magnitude < 1000:
        return f"{value:.4f}"
    if 1000 <= magnitude < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3e}"


def _format_speed(count: float, unit: str, seconds: float) -> str:
    speed = count / max(seconds, 1e-9)
    if speed >= 100:
        decimals = 0
    elif speed >= 1:
        decimals = 1
    else:
        decimals = 3
    return f"{speed:,.{decimals}f} {unit}/s"


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
