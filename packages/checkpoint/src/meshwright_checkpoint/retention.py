"""Which steps are kept."""

from collections.abc import Mapping
from dataclasses import dataclass

from meshwright import UsageError


@dataclass(frozen=True)
class Retention:
    keep: int | None
    best: str | None
    keep_best: int
    mode: str

    def __post_init__(self) -> None:
        for name, value in (("keep", 1 if self.keep is None else self.keep), ("keep_best", self.keep_best)):
            if type(value) is not int or value < 1:
                raise UsageError(f"{name} must be a whole number from 1, not {value!r}. keep=None keeps every step.")
        if self.mode not in ("min", "max"):
            raise UsageError(f'mode must be "min" or "max", not {self.mode!r}.')
        if self.best is None and (self.keep_best, self.mode) != (1, "min"):
            raise UsageError('keep_best and mode need a metric. Name one, as with best="eval_loss".')

    def ranked(self, metrics: Mapping[int, Mapping[str, float]]) -> list[int]:
        """The steps that have the metric, best first. Of equals, the earlier is better."""
        sign = 1 if self.mode == "min" else -1
        values = {step: sign * own[self.best] for step, own in metrics.items() if self.best and self.best in own}
        return sorted(values, key=lambda step: (values[step], step))

    def doomed(self, metrics: Mapping[int, Mapping[str, float]], damaged: set[int]) -> list[int]:
        """Given the whole steps' metrics. A damaged step takes no whole one's place, and goes when it is as old.

        >>> Retention(2, "loss", 1, "min").doomed({1: {"loss": 3}, 2: {"loss": 1}, 3: {}, 5: {}, 7: {}}, {4, 6})
        [1, 3, 4]
        """
        if self.keep is None or len(metrics) < self.keep:
            return []
        oldest = sorted(metrics)[-self.keep]
        best = self.ranked(metrics)[: self.keep_best]
        return [step for step in sorted({*metrics, *damaged}) if step < oldest and step not in best]
