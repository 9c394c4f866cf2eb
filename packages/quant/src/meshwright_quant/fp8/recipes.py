"""The FP8 recipes (Micikevicius et al., 2022, arXiv:2209.05433; Rouhani et al., 2023, arXiv:2310.10537).

With M the format's largest value, q = cast(clip(x * scale, -M, M)).
"""

import threading
from dataclasses import dataclass
from typing import Any

from meshwright import UsageError
from meshwright.arrays import Array, namespace
from meshwright.modules import Module, walk
from meshwright_quant.fake_quant import MX_BLOCK, SCHEME, LayerContext, Rounded, Saved, Scheme, amax_of
from meshwright_quant.formats.arithmetic import SMALLEST_NORMAL, in_blocks, keep_bits

E4M3 = "float8_e4m3fn"
E5M2 = "float8_e5m2"
_LARGEST = {E4M3: 448.0, E5M2: 57344.0}


class _AutocastState(threading.local):
    def __init__(self) -> None:
        self.enabled = True
        self.recipe: Recipe | None = None


#: What the innermost `fp8_autocast` of this thread has set.
autocast_state = _AutocastState()


@dataclass(frozen=True)
class Recipe(Scheme):
    """An FP8 scheme. Inputs and weights are E4M3."""

    gradient_dtype: str = E4M3
    power_of_two: bool = False
    emulate: bool = False

    def current(self) -> Scheme | None:
        if not autocast_state.enabled:
            return None
        override = autocast_state.recipe
        if override is None:
            return self
        if not override.has_delayed_state:
            return override
        if not self.has_delayed_state:
            raise UsageError('Delayed scaling needs state in the layers. Prepare with precision.name = "fp8-delayed".')
        return DelayedScaling(self.gradient_dtype, self.power_of_two, override.emulate)

    def _scale_for(self, amax: Array, largest: Array | float) -> Array:
        """The scale that takes `amax` to `largest`."""
        xp = namespace(amax)
        scale = xp.divide(xp.ones_like(amax) * largest, xp.where(amax < SMALLEST_NORMAL, largest, amax))
        scale = xp.clip(scale, 2.0**-60, 2.0**60)  # The product of two stays an f32.
        return keep_bits(scale, 1) if self.power_of_two else scale

    def _round(self, x: Array, dtype: str, *, rows: bool = False, across_tp: bool = False) -> Rounded:
        """Current scaling: `x`, or each of its rows, is scaled by its own amax."""
        amax = amax_of(x, rows=rows, across_tp=across_tp)
        return _round_with_scale(x, self._scale_for(amax, _LARGEST[dtype]), amax, dtype)


@dataclass(frozen=True)
class PerTensor(Recipe):
    """A scale for each tensor. Each is rounded once, and only bytes are saved for the backward pass."""

    def forward(self, context: LayerContext, x: Array, weight: Array, scale: Any) -> tuple[Array, Saved, Array | None]:
        x8 = self._round(x, E4M3)
        weight8 = self._round(weight, E4M3)
        y = context.rounded_matmul(x8, weight8, self.emulate)
        return y, (x8.codes, x8.scales, weight8.codes, weight8.scales), None

    def backward(
        self, context: LayerContext, saved: Any, grad_output: Array, *, needs_grad_x: bool, needs_grad_weight: bool
    ) -> tuple[Any, Any, Any]:
        grad8 = self._round(grad_output, self.gradient_dtype)
        grad_x, grad_weight = self._gradients(context, saved, grad8, needs_grad_x, needs_grad_weight)
        return grad_x, grad_weight, None

    def _gradients(
        self, context: LayerContext, saved: Any, grad8: Rounded, needs_grad_x: bool, needs_grad_weight: bool
    ) -> tuple[Any, Any]:
        x_codes, x_scale, weight_codes, weight_scale = saved
        x_t = Rounded(x_codes.T, x_scale)
        weight_t = Rounded(weight_codes.T, weight_scale)
        grad_x = context.rounded_matmul(grad8, weight_t, self.emulate) if needs_grad_x else None
        if not needs_grad_weight:
            return grad_x, None
        return grad_x, context.rounded_matmul(Rounded(grad8.codes.T, grad8.scales), x_t, self.emulate)


@dataclass(frozen=True)
class DelayedScaling(PerTensor):
    """A scale for each tensor, from the amaxes of the steps before."""

    has_delayed_state = True

    margin: int = 0
    history: int = 1024
    most_recent: bool = False

    def forward(self, context: LayerContext, x: Array, weight: Array, scale: Array) -> tuple[Array, Saved, Array]:
        xp = namespace(x)
        amax = xp.stack([amax_of(x), amax_of(weight)])
        scale = xp.astype(scale, xp.float32)
        x8 = _round_with_scale(x, scale[0], amax[0], E4M3)
        weight8 = _round_with_scale(weight, scale[1], amax[1], E4M3)
        gradient_scale = scale[2] / context.gradient_factor
        y = context.rounded_matmul(x8, weight8, self.emulate)
        return y, (x8.codes, x8.scales, weight8.codes, weight8.scales, gradient_scale), amax

    def backward(
        self, context: LayerContext, saved: Any, grad_output: Array, *, needs_grad_x: bool, needs_grad_weight: bool
    ) -> tuple[Any, Any, Any]:
        *operands, gradient_scale = saved
        amax = amax_of(grad_output)
        grad8 = _round_with_scale(grad_output, gradient_scale, amax, self.gradient_dtype)
        grad_x, grad_weight = self._gradients(context, operands, grad8, needs_grad_x, needs_grad_weight)
        return grad_x, grad_weight, amax / context.gradient_factor

    def next_state(self, scale: Array, history: Array, amax: Array) -> tuple[Array, Array, Array]:
        """The scales, (..., 3), the history, (..., 3, length) and newest first, and the amaxes for the next step.

        A zero or non-finite amax keeps the scale. A layer that has seen nothing keeps its history too.
        """
        xp = namespace(scale)
        is_finite = xp.isfinite(amax)
        has_run = xp.any(amax != 0, axis=-1, keepdims=True)
        newest = xp.where(is_finite, amax, 0.0)
        new_history = xp.concat([newest[..., None], history[..., :-1]], axis=-1)
        expected_amax = new_history[..., 0] if self.most_recent else xp.max(new_history, axis=-1)
        largest = [_LARGEST[dtype] * 2.0**-self.margin for dtype in (E4M3, E4M3, self.gradient_dtype)]
        new_scale = self._scale_for(expected_amax, xp.asarray(largest, dtype=scale.dtype, device=xp.device_of(scale)))
        scale = xp.where(has_run & is_finite & (expected_amax > 0), new_scale, scale)
        history = xp.where(has_run[..., None], new_history, history)
        return scale, history, xp.zeros_like(amax)


@dataclass(frozen=True)
class PerRow(Recipe):
    """Rowwise scaling: each matmul scales its operands along the axis that it sums over.

    For the weight's gradient that would be the tokens, and the result would depend on the micro-batch. So
    that one matmul is not rounded.
    """

    def forward(self, context: LayerContext, x: Array, weight: Array, scale: Any) -> tuple[Array, Saved, None]:
        x8 = self._round(x, E4M3, rows=True, across_tp=context.tp_splits_in)
        weight8 = self._round(weight, E4M3, rows=True, across_tp=context.tp_splits_in)
        return context.rounded_matmul(x8, weight8, self.emulate), (x, weight), None

    def backward(
        self, context: LayerContext, saved: Any, grad_output: Array, *, needs_grad_x: bool, needs_grad_weight: bool
    ) -> tuple[Any, Any, None]:
        x, weight = saved
        grad_x = self._grad_x(context, grad_output, weight) if needs_grad_x else None
        grad_weight = context.dense_matmul(grad_output.T, x.T) if needs_grad_weight else None
        return grad_x, grad_weight, None

    def _grad_x(self, context: LayerContext, grad_output: Array, weight: Array) -> Array:
        grad8 = self._round(grad_output, self.gradient_dtype, rows=True, across_tp=context.tp_splits_out)
        weight8_t = self._round(weight.T, E4M3, rows=True, across_tp=context.tp_splits_out)
        return context.rounded_matmul(grad8, weight8_t, self.emulate)


@dataclass(frozen=True)
class Microscaling(Recipe):
    """MXFP8: each matmul cuts its operands into blocks of 32 along the axis that it sums over."""

    def forward(self, context: LayerContext, x: Array, weight: Array, scale: Any) -> tuple[Array, Saved, None]:
        return self._matmul(context, x, weight), (x, weight), None

    def backward(
        self, context: LayerContext, saved: Any, grad_output: Array, *, needs_grad_x: bool, needs_grad_weight: bool
    ) -> tuple[Any, Any, None]:
        x, weight = saved
        grad_x = self._matmul(context, grad_output, weight.T) if needs_grad_x else None
        grad_weight = self._matmul(context, grad_output.T, x.T) if needs_grad_weight else None
        return grad_x, grad_weight, None

    def _matmul(self, context: LayerContext, a: Array, b: Array) -> Array:
        return context.rounded_matmul(microscaled(a), microscaled(b), self.emulate)


def layers_with_delayed_scaling(model: Module) -> dict[DelayedScaling, list[Module]]:
    """The model's layers that have such state, by their recipe. A shared layer comes once."""
    by_recipe: dict[DelayedScaling, dict[int, Module]] = {}
    for _, module in walk(model):
        scheme = SCHEME.own(module)
        if isinstance(scheme, DelayedScaling):
            by_recipe.setdefault(scheme, {})[id(module)] = module
    return {recipe: list(layers.values()) for recipe, layers in by_recipe.items()}


def microscaled(x: Array) -> Rounded:
    """E4M3 rows, padded to whole blocks. A block's divisor is 2^ceil(log2(amax / 448)), found from amax's bits."""
    xp = namespace(x)
    blocks = in_blocks(xp.astype(x, xp.float32), MX_BLOCK)
    amax = amax_of(blocks, rows=True)
    # 448 is 1.75 * 2^8, so any mantissa above 0.75 must carry into the exponent.
    biased_exponents = (xp.bitcast(amax, xp.int32) + (2**21 - 1)) >> 23
    biased_exponents = xp.clip(biased_exponents - 8, 1, 253)
    reciprocals = xp.bitcast((254 - biased_exponents) << 23, xp.float32)
    codes = _saturating_cast(blocks * reciprocals, E4M3)
    scales = xp.where(xp.isfinite(amax), xp.bitcast(biased_exponents << 23, xp.float32), float("nan"))
    return Rounded(xp.reshape(codes, (x.shape[0], blocks.shape[1] * MX_BLOCK)), scales[..., 0], blocks=True)


def _round_with_scale(x: Array, scale: Array, amax: Array, dtype: str) -> Rounded:
    """Clipping would hide an overflow from the loss scale, so one makes the results NaN."""
    xp = namespace(x)
    reciprocal = xp.where(xp.isfinite(amax), 1 / scale, float("nan"))
    return Rounded(_saturating_cast(xp.astype(x, xp.float32) * scale, dtype), reciprocal)


def _saturating_cast(x: Array, dtype: str) -> Array:
    xp = namespace(x)
    return xp.astype(xp.clip(x, -_LARGEST[dtype], _LARGEST[dtype]), getattr(xp, dtype))
