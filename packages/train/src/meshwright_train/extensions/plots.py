"""Plots of the log."""

import io
import json
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from meshwright import UsageError
from meshwright.installing import require
from meshwright.options import Names
from meshwright_checkpoint.storage import open_storage
from meshwright_train.extensions.base import Extension, as_names
from meshwright_train.extensions.log import Log
from meshwright_train.triggers import When

_MOST_POINTS = 1000


@dataclass
class _Series:
    """Sums of (count, step, over, under) in runs of `width` points, which doubles to keep them few."""

    runs: list[list[float]] = field(default_factory=list)
    width: int = 1

    def add(self, step: int, over: float, under: float = 1.0) -> None:
        if not self.runs or self.runs[-1][0] == self.width:
            if len(self.runs) == _MOST_POINTS:
                pairs = zip(self.runs[::2], self.runs[1::2], strict=True)
                self.runs = [[a + b for a, b in zip(*pair, strict=True)] for pair in pairs]
                self.width = 2 * self.width
            self.runs.append([0, 0, 0, 0])
        self.runs[-1] = [a + b for a, b in zip(self.runs[-1], (1, step, over, under), strict=True)]

    def points(self) -> tuple[list[float], list[float]]:
        return [step / count for count, step, _, _ in self.runs], [over / under for _, _, over, under in self.runs]


@dataclass(eq=False)
class Plots(Extension):
    """Draws the log's `keys`, by default all that end in "loss", and below them the throughput."""

    name = "plots"
    priority = Extension.READER - 10
    at_end = False
    first_only = True
    keys: Names | None = None
    _: KW_ONLY
    file: str = "plots.png"
    log_scale: bool = False
    trigger: When = "60 seconds"

    def __post_init__(self) -> None:
        require("matplotlib")
        if Path(self.file).suffix not in (".png", ".svg", ".pdf"):
            raise UsageError(f"Plots cannot write {self.file}. End its name in .png, .svg or .pdf.")

    def initialize(self, manager: Any) -> None:
        logs = [entry.extension for entry in manager.entries if isinstance(entry.extension, Log)]
        if not logs:
            raise UsageError("Plots draws what a Log has written. Add one, or give the manager out.")
        self._log, self._offset, self._place = logs[0], 0, str(manager.place(self.file))
        self._series: dict[str, _Series] = defaultdict(_Series)
        self._speed = _Series()
        self._unit = "steps/s"
        self._tokens = "tokens/s"

    def passed(self, manager: Any) -> None:
        self._tokens = "target tokens/s" if "_tokens" in manager.values else self._tokens
        for key in as_names(self.keys) or ():
            manager.has(key)

    def __call__(self, manager: Any) -> None:
        self.passed(manager)
        for line in self._log.lines(self._offset):
            self._offset += len(line)
            self._add(json.loads(line))
        if self._offset:
            folder, _, name = self._place.rpartition("/")
            open_storage(folder).write(name, [self._drawn()])

    def finalize(self, manager: Any) -> None:
        self(manager)

    def _add(self, line: dict[str, Any]) -> None:
        numbers = {key: x for key, x in line.items() if isinstance(x, int | float)}
        for key in as_names(self.keys) or [key for key in numbers if key.endswith("loss")]:
            if key in numbers:
                self._series[key].add(line["step"], numbers[key])
        if numbers.get("seconds", 0) > 0:
            self._unit = self._tokens if "tokens" in numbers else "steps/s"
            self._speed.add(line["step"], numbers.get("tokens", 1), numbers["seconds"])

    def _drawn(self) -> bytes:
        from matplotlib.figure import Figure  # Without pyplot, which has global state and may open a window.
        from matplotlib.ticker import MaxNLocator

        figure = Figure((8, 6), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        lines = [top.plot(*it.points(), marker="o" if len(it.runs) < 30 else "")[0] for it in self._series.values()]
        if lines:
            for text in top.legend(lines, list(self._series)).get_texts():
                text.set_parse_math(False)
        top.set(ylabel="" if self.keys else "loss", yscale="log" if self.log_scale else "linear")
        bottom.plot(*self._speed.points(), color="dimgray", linewidth=1)
        bottom.set(xlabel="step", ylabel=self._unit, ylim=(0, None))
        bottom.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        for axes in (top, bottom):
            axes.grid(alpha=0.3)
        figure.savefig(data := io.BytesIO(), format=Path(self.file).suffix[1:], dpi=120)
        return data.getvalue()
