"""Optimizers: one definition for both frameworks. All decay as p -= lr * weight_decay * p, and keep f32 state."""

from typing import Any, Protocol

from meshwright.interfaces import Optimizer
from meshwright_train.optimizers.adafactor import Adafactor
from meshwright_train.optimizers.elementwise import SGD, AdamW, Lion, RMSProp
from meshwright_train.optimizers.layout import Layout
from meshwright_train.optimizers.muon import Muon

__all__ = ["SGD", "Adafactor", "AdamW", "Lion", "Muon", "RMSProp"]


class Backend(Protocol):
    """How a framework builds what `make_optimizer` returns."""

    def make_scheduled(self, model: Any, options: Optimizer, layout: Layout, factors: Any, accumulate: int, /) -> Any:
        """The optimizer, wrapped in gradient accumulation, clipping, and a schedule's factor for each update."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from .torch import scheduled as for_torch

        return for_torch
    from .jax import scheduled as for_jax

    return for_jax
