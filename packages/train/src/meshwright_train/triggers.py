"""When an extension runs. A trigger is any function of the manager, and it is saved if it has a state dict.

It is asked once after each step, in every process, and must answer alike in all.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, ClassVar, Literal

from meshwright import UsageError

__all__ = ["At", "Best", "Every", "Maximum", "Minimum", "NoImprovement", "Once"]

Trigger = Callable[[Any], bool]
#: Also a number of steps, a list of steps, "once", or text such as "0.5 epochs" and "10 minutes". None is never.
When = int | str | list[int] | Trigger | None
_SECONDS = {"second": 1, "minute": 60, "hour": 3600}
_MOST_UNCHECKED = 20


class _Kept:
    """A trigger whose attributes `_kept` are in a snapshot."""

    _kept: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        """Its part of a snapshot."""
        return {name: getattr(self, name) for name in self._kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take that part back."""
        vars(self).update({name: state[name] for name in self._kept if name in state})


class Every(_Kept):
    """An interval of steps, of epochs (any fraction, computed exactly), or of the run's elapsed seconds."""

    _kept = ("fired_at",)

    def __init__(self, steps: int | None = None, *, epochs: float | None = None, seconds: float | None = None) -> None:
        given = {name: x for name, x in (("steps", steps), ("epochs", epochs), ("seconds", seconds)) if x is not None}
        if len(given) != 1:
            raise UsageError("Every takes one of steps, epochs and seconds.")
        check_amount(*given.popitem())
        self._steps = steps
        self._epochs = epochs and Fraction(str(epochs))
        self._seconds = seconds
        self.fired_at = 0.0
        self._next_check = 0
        self._checked: tuple[int, float] | None = None

    def __call__(self, manager: Any) -> bool:
        step: int = manager.step
        if self._steps:
            return step % self._steps == 0
        if self._epochs:
            over = self._epochs.numerator * _epoch_length(manager)
            under = self._epochs.denominator
            return step * under // over > (step - 1) * under // over
        return step >= self._next_check and self._is_late(manager)

    def _is_late(self, manager: Any) -> bool:
        """By rank 0's clock. Asking it is a collective, so several processes ask only when the time comes near."""
        assert self._seconds is not None
        now = (
            manager.process_group.broadcast(manager.elapsed_seconds)
            if manager.process_group.size > 1
            else manager.elapsed_seconds
        )
        if is_late := bool(now - self.fired_at >= self._seconds):
            self.fired_at = now
        if manager.process_group.size > 1 and self._checked is not None:
            pace = max(1e-9, (now - self._checked[1]) / (manager.step - self._checked[0]))
            self._next_check = manager.step + min(
                _MOST_UNCHECKED, int((self.fired_at + self._seconds - now) / pace / 2)
            )
        self._checked = manager.step, now
        return is_late


class At:
    """The listed steps, and the first steps that reach the listed epochs."""

    def __init__(self, *steps: int, epochs: Iterable[float] = ()) -> None:
        self._steps = {check_amount("steps", step) for step in steps}
        self._epochs = [Fraction(str(check_amount("epochs", epoch))) for epoch in epochs]
        if not (self._steps or self._epochs):
            raise UsageError("At needs at least one step or epoch.")

    def __call__(self, manager: Any) -> bool:
        return manager.step in self._steps or any(
            math.ceil(epoch * _epoch_length(manager)) == manager.step for epoch in self._epochs
        )


class Once(_Kept):
    """The first step at which it is asked, and not again after a resume."""

    _kept = ("has_fired",)
    has_fired = False

    def __call__(self, manager: Any) -> bool:
        has_fired = self.has_fired
        self.has_fired = True
        return not has_fired


class Best(_Kept):
    """Each step that reports `key` with `is_better(value, best so far)`. NaN is never better. It waits for it."""

    _kept: ClassVar[tuple[str, ...]] = ("best",)

    def __init__(self, key: str, is_better: Callable[[float, float], bool]) -> None:
        self.key = key
        self._is_better = is_better
        self.best: float | None = None

    def __call__(self, manager: Any) -> bool:
        return bool(self._improves(manager))

    def _improves(self, manager: Any) -> bool | None:
        if (value := manager.agreed(self.key)) is None:
            return None
        if improves := not math.isnan(value) and (self.best is None or bool(self._is_better(value, self.best))):
            self.best = value
        return improves


class Minimum(Best):
    """Each step that reports the least value of `key` so far."""

    def __init__(self, key: str) -> None:
        super().__init__(key, operator.lt)


class Maximum(Best):
    """Each step that reports the greatest value of `key` so far."""

    def __init__(self, key: str) -> None:
        super().__init__(key, operator.gt)


class NoImprovement(Best):
    """Each time that `patience` reports of `key` in a row have not beaten the best by more than `min_delta`."""

    _kept = ("best", "waited")
    waited = 0

    def __init__(
        self, key: str, patience: int = 3, *, mode: Literal["min", "max"] = "min", min_delta: float = 0.0
    ) -> None:
        if mode not in ("min", "max") or not min_delta >= 0:
            raise UsageError(f'mode must be "min" or "max", and min_delta 0 or more, not {mode!r} and {min_delta!r}.')
        sign = 1 if mode == "max" else -1
        self._patience = check_amount("patience", patience)
        super().__init__(key, lambda value, best: sign * (value - best) > min_delta)

    def __call__(self, manager: Any) -> bool:
        if (improves := self._improves(manager)) is None:
            return False
        self.waited = 0 if improves else (self.waited + 1) % self._patience
        return not improves and not self.waited


def as_trigger(when: When) -> Trigger:
    if when is None:
        return lambda manager: False
    if callable(when):
        return when
    if isinstance(when, list | tuple):
        return At(*when)
    if not isinstance(when, str):
        return Every(when)
    if (text := when.strip().lower()) == "once":
        return Once()
    if not (found := re.fullmatch(r"(\d+)|(\d*\.?\d+) *(step|epoch|second|minute|hour)s?", text)):
        raise UsageError(
            f'{when!r} is no trigger. Write a number of steps, "once", or as in "0.5 epochs" or "10 minutes".'
        )
    amount = float(found[1] or found[2])
    unit = found[3] or "step"
    if unit == "step":
        return Every(int(amount) if amount.is_integer() else amount)  # type: ignore[arg-type]
    return Every(epochs=amount) if unit == "epoch" else Every(seconds=amount * _SECONDS[unit])


def check_amount(name: str, amount: Any) -> Any:
    """Epochs and seconds may be fractions."""
    is_whole = name not in ("epochs", "seconds")
    kinds = hasattr(amount, "__index__") or (not is_whole and isinstance(amount, float | Fraction))
    if isinstance(amount, bool) or not kinds or not 0 < amount < math.inf:
        raise UsageError(
            f"{name} must be a {'whole number from 1' if is_whole else 'positive number'}, not {amount!r}."
        )
    return amount


def _epoch_length(manager: Any) -> int:
    if manager.steps_per_epoch is None:
        raise UsageError("A trigger counts epochs, whose length is not known. Give the manager steps_per_epoch.")
    return int(manager.steps_per_epoch)
