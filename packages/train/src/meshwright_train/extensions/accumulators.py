"""Statistics of reported values, over steps and ranks."""

import math
from collections import deque
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright.options import Names
from meshwright_checkpoint import PerProcess
from meshwright_checkpoint.state import Late
from meshwright_train.extensions.base import Extension, as_names
from meshwright_train.triggers import When
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_STATISTICS = ("mean", "min", "max", "std", "unbiased_std", "ratio")
# The keys in snapshots of what has been reduced over all ranks, and of what this rank has added since.
_REDUCED = "pooled"
_LOCAL = "own"


class Moments(NamedTuple):
    """Running statistics of some samples. Snapshots store the fields by name.

    Attributes:
        size: The number of samples.
        mean: Their mean.
        squares: The sum of their squared distances from the mean.
        least: The minimum.
        most: The maximum.
        per: The sum of a ratio's denominators.
    """

    size: int = 0
    mean: float = 0.0
    squares: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    per: float = 0.0

    @classmethod
    def of(cls, samples: Any, denominators: Any = 0.0) -> "Moments":
        x = np.asarray(samples, np.float64)
        if not x.size:
            return cls(per=float(np.sum(denominators)))
        with np.errstate(invalid="ignore"):
            mean = x.mean()
            squares = ((x - mean) ** 2).sum()
            return cls(x.size, float(mean), float(squares), float(x.min()), float(x.max()), float(np.sum(denominators)))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of samples, by Chan, Golub and LeVeque's formula, which subtracts no large sums."""
        per = self.per + other.per
        if not self.size:
            return other._replace(per=per)
        if not other.size:
            return self._replace(per=per)
        size = self.size + other.size
        delta = other.mean - self.mean
        mean = self.mean + delta * other.size / size if math.isfinite(delta) else self.mean + other.mean
        squares = self.squares + other.squares + delta * delta * self.size * other.size / size
        least = float(np.minimum(self.least, other.least))
        most = float(np.maximum(self.most, other.most))
        return Moments(size, mean, squares, least, most, per)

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
    """Aggregates a metric over all ranks and all steps since it last fired, and reports KEY_STATISTIC.

    Each rank's samples count, and those of a global JAX array once.

    Args:
        key: The name of the reported value.
        statistics: Some of "mean", "min", "max", "std", "unbiased_std" and "ratio".
        per: The name of another reported value. "ratio" is the sum of `key` over the sum of this.
        trigger: When it reports. It also does at the last step.
    """

    name = "accumulate"
    at_end = True
    key: str
    statistics: Names = ("mean",)
    _: KW_ONLY
    per: str | None = None
    trigger: When = 100

    def __post_init__(self) -> None:
        self.statistics = check_statistics(self.statistics, _STATISTICS)
        if ("ratio" in self.statistics) != (self.per is not None):
            raise UsageError('The statistic "ratio" and the key per go together. Give both, or neither.')
        self.name = f"accumulate-{self.key}"
        self._moments = {_REDUCED: Moments(), _LOCAL: Moments()}
        #: Which of those takes new samples.
        self._target = _LOCAL
        self._rank = 0
        self._last_step = 0
        self._pending: deque[Values] = deque()

    def initialize(self, manager: "Manager") -> None:
        self._rank = manager.process_group.rank
        # A process that is alone keeps one running sum, whose last bits then do not depend on when it was saved.
        self._target = _LOCAL if manager.process_group.size > 1 else _REDUCED

    def passed(self, manager: "Manager") -> None:
        if self._last_step != manager.step:
            self._last_step = manager.step
            has_samples = manager.has(self.key)
            has_denominators = self.per is not None and manager.has(self.per)
            if has_samples or has_denominators:
                self._pending.append(manager.values.only(self.key, self.per))
        while self._pending and self._pending[0].is_ready():
            self._moments[self._target] = self._add_steps(self._moments[self._target], self._pending.popleft())

    def __call__(self, manager: "Manager") -> None:
        self.passed(manager)
        self.flush(manager)
        moments = self._moments[_REDUCED]
        self._moments[_REDUCED] = Moments()
        if moments.size:
            results = moments.statistics()
            manager.report({f"{self.key}_{name}": results[name] for name in self.statistics})

    def flush(self, manager: "Manager") -> None:
        """Reduce over the ranks, so that the run can resume with another number of processes."""
        self._moments[self._target] = self._add_steps(self._moments[self._target], *self._pending)
        self._pending.clear()
        local = self._moments[_LOCAL]
        by_rank = manager.process_group.exchange(local) if manager.process_group.size > 1 else [local]
        reduced = self._moments[_REDUCED]
        for fields in by_rank:
            reduced = reduced.merge(Moments(*fields))
        self._moments = {_REDUCED: reduced, _LOCAL: Moments()}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: moments._asdict() for name, moments in self._moments.items()}
        if self._pending:
            add_pending = partial(self._add_steps, self._moments[self._target], *self._pending)
            state[self._target] = Late(lambda: add_pending()._asdict())
        state[_LOCAL] = PerProcess(state[_LOCAL])
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._moments = {_REDUCED: Moments(**state[_REDUCED]), _LOCAL: Moments(**state[_LOCAL].value)}

    def _add_steps(self, moments: Moments, *steps: Values) -> Moments:
        for values in steps:
            left_to_rank_zero = values.shared if self._rank else ()
            counted = {key: x for key, x in values.items() if x is not None and key not in left_to_rank_zero}
            samples = counted.get(self.key, ())
            denominators = counted.get(self.per or "", 0.0)
            moments = moments.merge(Moments.of(samples, denominators))
        return moments


def check_statistics(given: Any, known: tuple[str, ...]) -> tuple[str, ...]:
    """Return one name or several as a tuple, and refuse any that is not known."""
    names = tuple(as_names(given))
    for name in names:
        if name not in known:
            raise UsageError(f"There is no statistic {name!r}. {suggest(name, known)}")
    return names
