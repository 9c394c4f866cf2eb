"""Adafactor (Shazeer and Stern, 2018, arXiv:1804.04235)."""

import math
from typing import Literal

from pydantic import Field

from meshwright import UsageError, namespace
from meshwright.arrays import Array
from meshwright_train.optimizers.layout import Layout, TensorGroup
from meshwright_train.optimizers.rule import Arrays, Rule


class Adafactor(Rule):
    """Adafactor as in optax, but not scaled by the parameter's size, which would keep an adapter at its initial zero.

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
        axes = self._factored_axes(shape)
        return sum(size // shape[axis] for axis in axes) if axes else size

    def tensorwise_paths(self, layout: Layout) -> set[str]:
        return set(layout.tensors)

    def slot_names(self, groups: tuple[TensorGroup, ...], is_tensorwise: bool) -> tuple[str, ...]:
        is_factored = [bool(self._factored_axes(group.shape)) for group in groups]
        if any(is_factored) and not all(is_factored):
            raise UsageError(f"{groups[0].path} fuses tensors on both sides of optimizer.min_factored. Lower that.")
        return () if any(is_factored) else ("second_moment",)

    def statistic_shapes(self, group: TensorGroup) -> dict[str, tuple[int, ...]]:
        axes = self._factored_axes(group.shape)
        if not axes:
            return {}
        return {
            "row_moment": _reduced_shape(group.shape, axes[0]),
            "column_moment": _reduced_shape(group.shape, axes[1]),
        }

    def elementwise_step(self, slots: Arrays, gradient: Array, step: Array) -> tuple[Array, Arrays]:
        if not slots:
            return gradient, {}
        v = self._average(slots["second_moment"], gradient * gradient + self.eps, step)
        return gradient / namespace(v).sqrt(v), {"second_moment": v}

    def tensorwise_step(self, group: TensorGroup, x: Array, statistics: Arrays, step: Array) -> tuple[Array, Arrays]:
        xp = namespace(x)
        if statistics:
            column_axis, row_axis = self._factored_axes(group.shape)
            squares = x * x + self.eps
            rows = self._average(statistics["row_moment"], xp.mean(squares, axis=column_axis, keepdims=True), step)
            columns = self._average(statistics["column_moment"], xp.mean(squares, axis=row_axis, keepdims=True), step)
            x = x / xp.sqrt(rows / xp.mean(rows, axis=row_axis, keepdims=True)) / xp.sqrt(columns)
            statistics = {"row_moment": rows, "column_moment": columns}
        size = max(1, math.prod(group.shape))
        rms = xp.sqrt(xp.sum(x * x, axis=group.axes, keepdims=True) / size)
        return x / xp.clip(rms / self.update_clip, 1.0, None), statistics

    def _average(self, average: Array, value: Array, step: Array) -> Array:
        weight = step**-self.decay
        return (1 - weight) * average + weight * value

    def _factored_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The two largest axes, counted from the end and the later first. Empty if the tensor is not factored."""
        if len(shape) < 2:
            return ()
        by_size = sorted(range(-len(shape), 0), key=lambda axis: shape[axis])
        if shape[by_size[-2]] < self.min_factored:
            return ()
        return tuple(sorted(by_size[-2:], reverse=True))


def _reduced_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[axis] = 1
    return tuple(sizes)
