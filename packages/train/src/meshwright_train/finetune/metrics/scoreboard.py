"""Loads metrics, and adds up their sums over the rows."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from meshwright import MeshwrightError, UsageError
from meshwright.errors import PluginError, summary
from meshwright.registry import registry
from meshwright_train.finetune.data.records import escape_controls
from meshwright_train.finetune.metrics import Metric, Prediction
from meshwright_train.finetune.metrics.functions import FunctionMetric
from meshwright_train.finetune.user_functions import is_function


def load_metric(name: str) -> Metric:
    """A plugin's metric, or a user's function."""
    if is_function(name):
        return FunctionMetric(name)
    entry = registry().find("metrics", name)
    loaded = entry.load()
    if not (isinstance(loaded, type) and issubclass(loaded, Metric)):
        raise PluginError(f"In the plugin {entry.plugin}, {name} is not a subclass of Metric.")
    metric = loaded()
    metric.name = name
    return metric


def suited_metrics(expected: Sequence[str]) -> list[Metric]:
    """The installed metrics that suit these expected answers. One that cannot be loaded has not been asked for."""
    metrics = []
    for entry in registry().entries("metrics") if expected else ():
        if not entry.description.requires:  # An optional library is imported only on request.
            with suppress(MeshwrightError):
                metrics.append(load_metric(entry.description.name))
    return [metric for metric in metrics if metric.suits(expected)]


class Scoreboard:
    """The totals of some metrics. It keeps no row."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics
        self._totals: list[dict[Any, float]] = [defaultdict(float) for _ in metrics]
        self._rows = [0] * len(metrics)

    def add(self, prediction: Prediction, where: str) -> None:
        for index, metric in enumerate(self._metrics):
            if prediction.expected is None and metric.needs_expected:
                continue
            try:
                sums = metric.sums(prediction)
            except Exception as error:  # It may be the user's, and can raise anything.
                problem = f"The metric {metric.name} fails on the answer to {where} ({summary(error)}). Mend it."
                raise UsageError(escape_controls(problem)) from error
            self._rows[index] += 1
            for key, value in sums.items():
                self._totals[index][key] += value

    def results(self) -> dict[str, Any]:
        """A metric that had no row is None."""
        results: dict[str, Any] = {}
        for metric, totals, rows in zip(self._metrics, self._totals, self._rows, strict=True):
            results |= metric.result(dict(totals), rows) if rows else {metric.name: None}
        return results
