"""Training through a rounding, whose gradient is taken to be 1 (Bengio et al., 2013, arXiv:1308.3432)."""

from dataclasses import dataclass
from typing import Any

from meshwright import QuantizedArray, namespace, ops
from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright_quant.fake_quant import Rounded, Saved, Scheme, Site, amax_of
from meshwright_quant.formats.arithmetic import flush


@dataclass(frozen=True)
class RoundedWeights(Scheme):
    """Quantization-aware training: the layer computes what it would if it were quantized now."""

    quantizer: Quantizer
    kernel: str | None

    def forward(self, site: Site, x: Array, weight: Array, scale: None) -> tuple[Array, Saved, None]:
        quantized = self._quantized(weight)
        y = ops.quantized_matmul(x, quantized, implementation=self.kernel)
        return y, (x, quantized.codes, quantized.scales), None

    def backward(self, site: Site, saved: Any, dy: Array, wanted: tuple[bool, bool]) -> tuple[Any, Any, None]:
        x, codes, scales = saved
        weight = QuantizedArray(codes, scales, x.shape[1], self.quantizer)
        dx = site.dense(dy, weight.dequantize(dy.dtype).T) if wanted[0] else None
        return dx, site.dense(dy.T, x.T) if wanted[1] else None, None

    def for_experts(self, site: Site, x: Array, weight: Array) -> tuple[Array, Array]:
        return x, _in_place_of(weight, self._quantized(namespace(x).stop_gradient(weight)).dequantize())

    def _quantized(self, weight: Array) -> QuantizedArray:
        codes, scales = self.quantizer.quantize(weight)
        return QuantizedArray(codes, scales, weight.shape[-1], self.quantizer)


@dataclass(frozen=True)
class Int8Products(Scheme):
    """The forward product is of int8 rows. The backward ones are of those rounded rows, in the gradient's dtype."""

    def forward(self, site: Site, x: Array, weight: Array, scale: None) -> tuple[Array, Saved, None]:
        a = _int8(x, site.cut_in)
        b = _int8(weight, site.cut_in)
        return site.multiply(a, b, False), (a.codes, a.scales, b.codes, b.scales), None

    def backward(self, site: Site, saved: Saved, dy: Array, wanted: tuple[bool, bool]) -> tuple[Any, Any, None]:
        xp = namespace(dy)
        x = Rounded(saved[0], saved[1])
        weight = Rounded(saved[2], saved[3])
        dx = site.dense(dy, xp.astype(weight.dense(), dy.dtype).T) if wanted[0] else None
        return dx, site.dense(dy.T, xp.astype(x.dense(), dy.dtype).T) if wanted[1] else None, None

    def for_experts(self, site: Site, x: Array, weight: Array) -> tuple[Array, Array]:
        x, weight = (_in_place_of(a, _int8(namespace(a).stop_gradient(a), site.cut_in).dense()) for a in (x, weight))
        return x, weight


def _int8(x: Array, is_cut: bool) -> Rounded:
    """As the int8 quantizer rounds rows. One that is not finite has an infinite scale, and so spoils its results."""
    xp = namespace(x)
    scales = flush(amax_of(x, rows=True, is_cut=is_cut) * (1 / 127))
    inverse = xp.divide(xp.ones_like(scales), xp.where(scales == 0, float("inf"), scales))
    return Rounded(xp.astype(xp.round(xp.clip(xp.astype(x, xp.float32) * inverse, -127, 127)), xp.int8), scales)


def _in_place_of(x: Array, rounded: Array) -> Array:
    xp = namespace(x)
    return xp.astype(rounded, x.dtype) + (x - xp.stop_gradient(x))
