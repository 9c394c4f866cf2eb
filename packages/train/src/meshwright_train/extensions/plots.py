"""Plots of the log."""

import io
import json
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from meshwright import UsageError
from meshwright.installing import require
from meshwright.options import Names
from meshwright_checkpoint.storage import open_storage
from meshwright_train.extensions.base import Extension, as_names
from meshwright_train.extensions.log import Log
from meshwright_train.triggers import When

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_MAX_POINTS = 1000
# A curve with fewer points than this shows each as a dot.
_FEW_POINTS = 30


class _Bucket(NamedTuple):
    """Sums over consecutive lines of the log, which are drawn as one point."""

    size: int = 0
    steps: int = 0
    numerator: float = 0
    denominator: float = 0

    def merge(self, other: "_Bucket") -> "_Bucket":
        return _Bucket._make(ours + theirs for ours, theirs in zip(self, other, strict=True))


@dataclass
class _Series:
    """A curve, downsampled: `bucket_size` doubles whenever there would be too many points."""

    buckets: list[_Bucket] = field(default_factory=list)
    bucket_size: int = 1

    def add(self, step: int, numerator: float, denominator: float = 1.0) -> None:
        if not self.buckets or self.buckets[-1].size == self.bucket_size:
            if len(self.buckets) == _MAX_POINTS:
                pairs = zip(self.buckets[::2], self.buckets[1::2], strict=True)
                self.buckets = [first.merge(second) for first, second in pairs]
                self.bucket_size *= 2
            self.buckets.append(_Bucket())
        self.buckets[-1] = self.buckets[-1].merge(_Bucket(1, step, numerator, denominator))

    def points(self) -> tuple[list[float], list[float]]:
        steps = [bucket.steps / bucket.size for bucket in self.buckets]
        values = [bucket.numerator / bucket.denominator for bucket in self.buckets]
        return steps, values


@dataclass(eq=False)
class Plots(Extension):
    """Plots the loss curves from the `Log`, and below them the throughput.

    Args:
        keys: The names to draw. By default, all that end in "loss".
        file: A .png, .svg or .pdf, relative to the manager's `out`.
        log_scale: Whether the upper plot has a logarithmic axis.
        trigger: When it draws. It also does when the loop ends.
    """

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

    def initialize(self, manager: "Manager") -> None:
        logs = [entry.extension for entry in manager.entries if isinstance(entry.extension, Log)]
        if not logs:
            raise UsageError("Plots draws what a Log has written. Add one, or give the manager out.")
        self._log = logs[0]
        self._bytes_read = 0
        self._location = str(manager.place(self.file))
        self._series: dict[str, _Series] = defaultdict(_Series)
        self._throughput = _Series()
        self._throughput_unit = "steps/s"
        self._token_unit = "tokens/s"

    def passed(self, manager: "Manager") -> None:
        if "_tokens" in manager.values:
            self._token_unit = "target tokens/s"
        for key in as_names(self.keys) or ():
            manager.has(key)  # So that it warns of one that no step reports.

    def __call__(self, manager: "Manager") -> None:
        self.passed(manager)
        for line in self._log.lines(self._bytes_read):
            self._bytes_read += len(line)
            self._add_line(json.loads(line))
        if self._bytes_read:
            folder, _, name = self._location.rpartition("/")
            open_storage(folder).write(name, [self._render()])

    def finalize(self, manager: "Manager") -> None:
        self(manager)

    def _add_line(self, line: dict[str, Any]) -> None:
        numbers = {key: value for key, value in line.items() if isinstance(value, int | float)}
        keys = as_names(self.keys) or [key for key in numbers if key.endswith("loss")]
        for key in keys:
            if key in numbers:
                self._series[key].add(line["step"], numbers[key])
        if numbers.get("seconds", 0) > 0:
            self._throughput_unit = self._token_unit if "tokens" in numbers else "steps/s"
            self._throughput.add(line["step"], numbers.get("tokens", 1), numbers["seconds"])

    def _render(self) -> bytes:
        from matplotlib.figure import Figure  # Without pyplot, which has global state and may open a window.

        figure = Figure((8, 6), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
        self._draw_metrics(top)
        self._draw_throughput(bottom)
        for axes in (top, bottom):
            axes.grid(alpha=0.3)
        image = io.BytesIO()
        figure.savefig(image, format=Path(self.file).suffix.removeprefix("."), dpi=120)
        return image.getvalue()

    def _draw_metrics(self, axes: Any) -> None:
        curves = []
        for series in self._series.values():
            marker = "o" if len(series.buckets) < _FEW_POINTS else ""
            curves += axes.plot(*series.points(), marker=marker)
        if curves:
            legend = axes.legend(curves, list(self._series))
            for text in legend.get_texts():
                text.set_parse_math(False)
        axes.set(ylabel="" if self.keys else "loss", yscale="log" if self.log_scale else "linear")

    def _draw_throughput(self, axes: Any) -> None:
        from matplotlib.ticker import MaxNLocator

        axes.plot(*self._throughput.points(), color="dimgray", linewidth=1)
        axes.set(xlabel="step", ylabel=self._throughput_unit, ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
