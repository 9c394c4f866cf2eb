"""The retention policy: which checkpoints are kept, and which are pruned."""

from collections.abc import Mapping
from dataclasses import dataclass

from meshwright import UsageError


@dataclass(frozen=True)
class Retention:
    """The arguments of `Store` that have the same names."""

    keep: int | None
    best: str | None
    keep_best: int
    mode: str

    def __post_init__(self) -> None:
        if self.keep is not None:
            _check_count("keep", self.keep)
        _check_count("keep_best", self.keep_best)
        if self.mode not in ("min", "max"):
            raise UsageError(f'mode must be "min" or "max", not {self.mode!r}.')
        if self.best is None and (self.keep_best, self.mode) != (1, "min"):
            raise UsageError('keep_best and mode need a metric. Name one, as with best="eval_loss".')

    def ranked(self, metrics_by_step: Mapping[int, Mapping[str, float]]) -> list[int]:
        """The steps that have the metric, best first. Of equals, the earlier is better."""
        if not self.best:
            return []
        sign = 1 if self.mode == "min" else -1
        scores = {step: sign * metrics[self.best] for step, metrics in metrics_by_step.items() if self.best in metrics}
        return sorted(scores, key=lambda step: (scores[step], step))

    def steps_to_prune(self, metrics_by_step: Mapping[int, Mapping[str, float]], damaged: set[int]) -> list[int]:
        """The steps to remove, given the metrics of the intact ones.

        A damaged step does not count towards `keep`, and is removed once an intact step of its age would be.

        >>> metrics_by_step = {1: {"loss": 3}, 2: {"loss": 1}, 3: {}, 5: {}, 7: {}}
        >>> Retention(keep=2, best="loss", keep_best=1, mode="min").steps_to_prune(metrics_by_step, damaged={4, 6})
        [1, 3, 4]
        """
        if self.keep is None or len(metrics_by_step) < self.keep:
            return []
        oldest_kept = sorted(metrics_by_step)[-self.keep]
        best_steps = self.ranked(metrics_by_step)[: self.keep_best]
        return [step for step in sorted({*metrics_by_step, *damaged}) if step < oldest_kept and step not in best_steps]


def _check_count(name: str, value: int) -> None:
    if type(value) is not int or value < 1:
        raise UsageError(f"{name} must be a whole number from 1, not {value!r}. keep=None keeps every step.")
