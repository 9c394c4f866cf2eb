"""Adafactor (Shazeer and Stern, 2018, arXiv:1804.04235)."""

import math
from typing import Literal

from pydantic import Field

from meshwright import UsageError, namespace
from meshwright.arrays import Array
from meshwright_train.optimizers.layout import Layout, Tensors
from meshwright_train.optimizers.rule import Arrays, Rule


class Adafactor(Rule):
    """optax's, without its scaling by the parameter's own size, under which an adapter that starts at zero stays there.

    v averages g² + eps with the weight step^-decay. If a tensor's two largest dimensions reach `min_factored`, only
    v's means along each are kept. The direction is g / sqrt(v), scaled down to a root mean square of `update_clip`.
    """

    name: Literal["adafactor"] = "adafactor"
    """Keeps a large matrix's second moment as two vectors."""
    decay: float = Field(0.8, gt=0, le=1)
    """The exponent by which the second moment's weight falls: step^-decay."""
    eps: float = Field(1e-30, gt=0)
    """Added to each squared gradient."""
    min_factored: int = Field(128, gt=0)
    """The size that a tensor's two largest dimensions must reach for it to be factored."""
    update_clip: float = Field(1.0, gt=0)
    """The largest root mean square of a tensor's direction."""

    def state_bytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        size = super().state_bytes(shape, itemsize)
        axes = self._factored(shape)
        return sum(size // shape[axis] for axis in axes) if axes else size

    def coupled(self, layout: Layout) -> set[str]:
        return set(layout.tensors)

    def slots(self, tensors: tuple[Tensors, ...], is_coupled: bool) -> tuple[str, ...]:
        if len(kinds := {self._keeps_all(each) for each in tensors}) > 1:
            raise UsageError(f"{tensors[0].path} fuses tensors on both sides of optimizer.min_factored. Lower that.")
        return ("second_moment",) * kinds.pop()

    def statistics(self, tensors: Tensors) -> dict[str, tuple[int, ...]]:
        if self._keeps_all(tensors):
            return {}
        shapes = [
            [1 if i == axis else n for i, n in zip(tensors.axes, tensors.shape, strict=True)]
            for axis in self._factored(tensors.shape)
        ]
        return dict(zip(("row_moment", "column_moment"), map(tuple, shapes), strict=True))

    def advance(self, slots: Arrays, gradient: Array, step: Array) -> tuple[Array, Arrays]:
        if not slots:
            return gradient, {}
        v = self._averaged(slots["second_moment"], gradient * gradient + self.eps, step)
        return gradient / namespace(v).sqrt(v), {"second_moment": v}

    def couple(self, tensors: Tensors, x: Array, statistics: Arrays, step: Array) -> tuple[Array, Arrays]:
        xp = namespace(x)
        if statistics:
            axes = self._factored(tensors.shape)
            squares = x * x + self.eps
            rows, columns = (
                self._averaged(statistics[name], xp.mean(squares, axis=axis, keepdims=True), step)
                for name, axis in zip(("row_moment", "column_moment"), axes, strict=True)
            )
            x = x / xp.sqrt(rows / xp.mean(rows, axis=axes[1], keepdims=True)) / xp.sqrt(columns)
            statistics = {"row_moment": rows, "column_moment": columns}
        size = xp.sqrt(xp.sum(x * x, axis=tensors.axes, keepdims=True) / max(1, math.prod(tensors.shape)))
        return x / xp.clip(size / self.update_clip, 1.0, None), statistics

    def _averaged(self, former: Array, new: Array, step: Array) -> Array:
        weight = step**-self.decay
        return (1 - weight) * former + weight * new

    def _keeps_all(self, tensors: Tensors) -> bool:
        return not self._factored(tensors.shape)

    def _factored(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The later of the two axes first."""
        largest = sorted(range(-len(shape), 0), key=shape.__getitem__)[-2:]
        return tuple(sorted(largest, reverse=True)) if len(shape) > 1 and shape[largest[0]] >= self.min_factored else ()
