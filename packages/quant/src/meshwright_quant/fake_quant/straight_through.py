"""The straight-through estimator: a rounding's gradient is taken to be 1 (Bengio et al., 2013, arXiv:1308.3432)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from meshwright import QuantizedArray, namespace, ops
from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright_quant.fake_quant import LayerContext, Rounded, Saved, Scheme, amax_of
from meshwright_quant.formats.arithmetic import flush_to_zero


@dataclass(frozen=True)
class RoundedWeights(Scheme):
    """Quantization-aware training (QAT): the layer computes what it would if it were quantized now."""

    quantizer: Quantizer
    kernel: str | None

    def forward(self, context: LayerContext, x: Array, weight: Array, scale: None) -> tuple[Array, Saved, None]:
        arrays = self.quantizer.quantize(weight)
        y = ops.quantized_matmul(x, self._as_weight(arrays, weight.shape[-1]), implementation=self.kernel)
        return y, (x, *arrays), None

    def backward(
        self, context: LayerContext, saved: Any, grad_output: Array, *, needs_grad_x: bool, needs_grad_weight: bool
    ) -> tuple[Any, Any, None]:
        x, *arrays = saved
        weight = self._as_weight(arrays, x.shape[1])
        grad_x = context.dense_matmul(grad_output, weight.dequantize(grad_output.dtype).T) if needs_grad_x else None
        grad_weight = context.dense_matmul(grad_output.T, x.T) if needs_grad_weight else None
        return grad_x, grad_weight, None

    def for_experts(self, context: LayerContext, x: Array, weight: Array) -> tuple[Array, Array]:
        arrays = self.quantizer.quantize(namespace(x).stop_gradient(weight))
        rounded = self._as_weight(arrays, weight.shape[-1]).dequantize()
        return x, _straight_through(weight, rounded)

    def _as_weight(self, arrays: Sequence[Array], in_features: int) -> QuantizedArray:
        """With its scales in f32, and in no table."""
        codes, scales, *extras = arrays
        by_name = dict(zip(self.quantizer.extra_arrays, extras, strict=True))
        return QuantizedArray(codes, scales, in_features, self.quantizer, None, by_name)


@dataclass(frozen=True)
class Int8Matmuls(Scheme):
    """The forward matmul is of int8 rows. The backward ones are of those rounded rows, in the gradient's dtype."""

    def forward(self, context: LayerContext, x: Array, weight: Array, scale: None) -> tuple[Array, Saved, None]:
        x8 = _round_to_int8(x, context)
        weight8 = _round_to_int8(weight, context)
        y = context.rounded_matmul(x8, weight8, False)
        return y, (x8.codes, x8.scales, weight8.codes, weight8.scales), None

    def backward(
        self, context: LayerContext, saved: Saved, grad_output: Array, *, needs_grad_x: bool, needs_grad_weight: bool
    ) -> tuple[Any, Any, None]:
        xp = namespace(grad_output)
        x_codes, x_scales, weight_codes, weight_scales = saved

        def transposed(codes: Array, scales: Array) -> Array:
            return xp.astype(Rounded(codes, scales).dense(), grad_output.dtype).T

        grad_x = context.dense_matmul(grad_output, transposed(weight_codes, weight_scales)) if needs_grad_x else None
        grad_weight = context.dense_matmul(grad_output.T, transposed(x_codes, x_scales)) if needs_grad_weight else None
        return grad_x, grad_weight, None

    def for_experts(self, context: LayerContext, x: Array, weight: Array) -> tuple[Array, Array]:
        def fake_quantized(operand: Array) -> Array:
            rounded = _round_to_int8(namespace(operand).stop_gradient(operand), context).dense()
            return _straight_through(operand, rounded)

        return fake_quantized(x), fake_quantized(weight)


def _round_to_int8(x: Array, context: LayerContext) -> Rounded:
    """As the int8 quantizer rounds rows. One that is not finite has an infinite scale, and so spoils its results."""
    xp = namespace(x)
    scales = flush_to_zero(amax_of(x, rows=True, across_tp=context.tp_splits_in) * (1 / 127))
    reciprocals = xp.divide(xp.ones_like(scales), xp.where(scales == 0, float("inf"), scales))
    codes = xp.astype(x, xp.float32) * reciprocals
    codes = xp.clip(codes, -127, 127)
    codes = xp.round(codes)
    return Rounded(xp.astype(codes, xp.int8), scales)


def _straight_through(x: Array, rounded: Array) -> Array:
    """The values of `rounded`, with the gradient of `x`."""
    xp = namespace(x)
    return xp.astype(rounded, x.dtype) + (x - xp.stop_gradient(x))
