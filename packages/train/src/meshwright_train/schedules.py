"""Learning-rate schedules. Each rises linearly to the full rate at step `warmup_steps`, and ends at the last step."""

import math
from abc import abstractmethod
from itertools import pairwise
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, field_validator

from meshwright.interfaces import Schedule


class Constant(Schedule):
    """A constant learning rate, after the warm-up."""

    name: Literal["constant"] = "constant"
    """Stays at the full rate."""

    def factor(self, step: int, steps: int) -> float:
        return min(1.0, step / max(1, self.warmup_steps))


class _AfterWarmUp(Schedule):
    """A schedule that is a function of the share of the steps after the warm-up."""

    def factor(self, step: int, steps: int) -> float:
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        progress = (step - self.warmup_steps) / max(1, steps - self.warmup_steps)
        return self.at(min(1.0, progress))

    @abstractmethod
    def at(self, progress: float) -> float:
        """The factor when that share of the steps after the warm-up is done."""


class _Decaying(_AfterWarmUp):
    """A schedule that decays from the full rate to a fraction of it."""

    end: float = Field(0.0, ge=0)
    """The learning rate at the last step, as a fraction of the full rate."""


class Linear(_Decaying):
    """Linear decay to `end`.

    >>> [Linear(warmup_steps=2).factor(step, 6) for step in range(1, 7)]
    [0.5, 1.0, 0.75, 0.5, 0.25, 0.0]
    """

    name: Literal["linear"] = "linear"
    """Linear decay."""

    def at(self, progress: float) -> float:
        return 1 + (self.end - 1) * progress


class Cosine(_Decaying):
    """Cosine decay to `end`, along half a period (Loshchilov and Hutter, 2017, arXiv:1608.03983)."""

    name: Literal["cosine"] = "cosine"
    """Cosine decay."""

    def at(self, progress: float) -> float:
        return self.end + (1 - self.end) * (1 + math.cos(math.pi * progress)) / 2


class WarmupStableDecay(_Decaying):
    """Warmup-stable-decay: the full rate, then linear decay over the last `decay_share` of the steps after warm-up."""

    name: Literal["wsd"] = "wsd"
    """Warmup-stable-decay: stays at the full rate, and decays at the end."""
    decay_share: float = Field(0.1, gt=0, le=1)
    """The share of the steps after the warm-up over which the rate decays."""

    def at(self, progress: float) -> float:
        return self.end + (1 - self.end) * min(1.0, (1 - progress) / self.decay_share)


class Custom(_AfterWarmUp):
    """A piecewise linear schedule through `points`."""

    name: Literal["custom"] = "custom"
    """Piecewise linear, through `points`."""
    points: tuple[tuple[NonNegativeFloat, NonNegativeFloat], ...] = Field(min_length=1)
    """Pairs of a share of the steps after the warm-up and a factor, such as `[[0, 1], [0.8, 0.5], [1, 0]]`."""

    @field_validator("points")
    @classmethod
    def _check_order(cls, points: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
        shares = [share for share, _ in points]
        if shares[-1] > 1 or any(earlier >= later for earlier, later in pairwise(shares)):
            raise ValueError("each pair is a share of the run and a factor, and the shares must rise, from 0 to 1")
        return points

    def at(self, progress: float) -> float:
        shares, factors = zip(*self.points, strict=True)
        return float(np.interp(progress, shares, factors))
