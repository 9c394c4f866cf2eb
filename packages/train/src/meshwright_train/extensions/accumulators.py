"""Statistics of reported values, over steps and ranks."""

import math
from collections import deque
from dataclasses import KW_ONLY, dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright.options import Names
from meshwright_checkpoint import PerProcess
from meshwright_checkpoint.state import Late
from meshwright_train.extensions.base import Extension, as_names
from meshwright_train.triggers import When
from meshwright_train.values import Values

_STATISTICS = ("mean", "min", "max", "std", "unbiased_std", "ratio")


class Moments(NamedTuple):
    """`squares` sums the squared distances from the mean, and `per` the denominators of a ratio."""

    size: int = 0
    mean: float = 0.0
    squares: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    per: float = 0.0

    @classmethod
    def of(cls, samples: Any, per: Any = 0.0) -> "Moments":
        if not (x := np.asarray(samples, np.float64)).size:
            return cls(per=float(np.sum(per)))
        with np.errstate(invalid="ignore"):
            return cls(x.size, *map(float, (mean := x.mean(), ((x - mean) ** 2).sum(), x.min(), x.max(), np.sum(per))))

    def joined(self, other: "Moments") -> "Moments":
        """By Chan, Golub and LeVeque's formula, which subtracts no large sums."""
        if not (self.size and other.size):
            return (self if self.size else other)._replace(per=self.per + other.per)
        size = self.size + other.size
        gap = other.mean - self.mean
        mean = self.mean + gap * other.size / size if math.isfinite(gap) else self.mean + other.mean
        squares = self.squares + other.squares + gap * gap * self.size * other.size / size
        least = float(np.minimum(self.least, other.least))
        most = float(np.maximum(self.most, other.most))
        return Moments(size, mean, squares, least, most, self.per + other.per)

    def statistics(self) -> dict[str, float]:
        return {
            "mean": self.mean,
            "min": self.least,
            "max": self.most,
            "std": math.sqrt(self.squares / self.size),
            "unbiased_std": math.sqrt(self.squares / (self.size - 1)) if self.size > 1 else math.nan,
            "ratio": self.mean * self.size / self.per if self.per else math.nan,
        }


@dataclass(eq=False)
class Accumulate(Extension):
    """Pools the samples of `key` since it last fired, and reports each statistic as KEY_STATISTIC.

    "ratio" is their sum over the sum of the value `per`. Each rank's samples count, and a global JAX array's once.
    """

    name = "accumulate"
    at_end = True
    key: str
    statistics: Names = ("mean",)
    _: KW_ONLY
    per: str | None = None
    trigger: When = 100

    def __post_init__(self) -> None:
        self.statistics = checked_statistics(self.statistics, _STATISTICS)
        if ("ratio" in self.statistics) != (self.per is not None):
            raise UsageError('The statistic "ratio" and the key per go together. Give both, or neither.')
        self.name = f"accumulate-{self.key}"
        self._sums = {"pooled": Moments(), "own": Moments()}
        self._rank = 0
        self._step = 0
        self._open = "own"
        self._waiting: deque[Values] = deque()

    def initialize(self, manager: Any) -> None:
        # A process that is alone keeps one running sum, whose last bits then do not depend on when it was saved.
        self._rank = manager.process_group.rank
        self._open = "own" if manager.process_group.size > 1 else "pooled"

    def passed(self, manager: Any) -> None:
        is_new = self._step != manager.step
        self._step = manager.step
        if is_new and manager.has(self.key) | (self.per is not None and manager.has(self.per)):
            self._waiting.append(manager.values.only(self.key, self.per))
        while self._waiting and self._waiting[0].is_ready():
            self._sums[self._open] = self._with(self._sums[self._open], self._waiting.popleft())

    def __call__(self, manager: Any) -> None:
        self.passed(manager)
        self.flush(manager)
        pooled = self._sums["pooled"]
        self._sums["pooled"] = Moments()
        if pooled.size:
            manager.report({f"{self.key}_{name}": pooled.statistics()[name] for name in self.statistics})

    def flush(self, manager: Any) -> None:
        """Once pooled, the samples can go on with other processes."""
        self._sums[self._open] = self._with(self._sums[self._open], *self._waiting)
        self._waiting.clear()
        everyone = (
            manager.process_group.exchange(self._sums["own"]) if manager.process_group.size > 1 else [self._sums["own"]]
        )
        pooled = reduce(Moments.joined, (Moments(*own) for own in everyone), self._sums["pooled"])
        self._sums = {"pooled": pooled, "own": Moments()}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: sums._asdict() for name, sums in self._sums.items()}
        if self._waiting:
            whole = partial(self._with, self._sums[self._open], *self._waiting)
            state[self._open] = Late(lambda: whole()._asdict())
        return state | {"own": PerProcess(state["own"])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums = {"pooled": Moments(**state["pooled"]), "own": Moments(**state["own"].value)}

    def _with(self, moments: Moments, *steps: Values) -> Moments:
        for values in steps:
            own = {key: x for key, x in values.items() if x is not None and not (self._rank and key in values.shared)}
            moments = moments.joined(Moments.of(own.get(self.key, ()), own.get(self.per or "", 0.0)))
        return moments


def checked_statistics(given: Any, known: tuple[str, ...]) -> tuple[str, ...]:
    for name in (names := tuple(as_names(given))):
        if name not in known:
            raise UsageError(f"There is no statistic {name!r}. {suggest(name, known)}")
    return names
