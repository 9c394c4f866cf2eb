"""Quantized arrays: codes and scales, with the format that gives them meaning."""

from dataclasses import dataclass
from typing import Any

from meshwright.arrays import Array, is_floating, namespace
from meshwright.errors import UsageError
from meshwright.interfaces import Quantizer
from meshwright.plan import choose


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    """A weight of shape (..., out, in) in a quantizer's format. In JAX it is a pytree."""

    codes: Array
    scales: Array
    in_features: int
    quantizer: Quantizer

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.in_features)

    def dequantize(self, dtype: Any = None) -> Array:
        """The dense weight, in f32 unless another of its framework's dtypes is given."""
        dense = self.quantizer.dequantize(self.codes, self.scales, self.in_features)
        return dense if dtype is None else namespace(dense).astype(dense, dtype, copy=False)


def quantize(weight: Array, quantizer: str | Quantizer, **options: Any) -> QuantizedArray:
    """Quantize a NumPy, torch or JAX array along its last axis, with a quantizer such as "nf4"."""
    if isinstance(quantizer, str):
        chosen = choose("quantizers", {"name": quantizer, **options}, Quantizer, "quant")
    elif options:
        raise UsageError(f"{', '.join(options)} can only be given together with a quantizer's name.")
    else:
        chosen = quantizer
    xp = namespace(weight)
    if not is_floating(weight) or weight.ndim == 0 or weight.shape[-1] == 0:
        raise UsageError(f"quantize needs rows of floats, not {weight.dtype} of shape {tuple(weight.shape)}.")
    with xp.exact(weight):
        codes, scales = chosen.quantize(xp.stop_gradient(weight))
    if xp.is_concrete(scales) and not xp.all(xp.isfinite(scales)):
        raise UsageError("A weight that holds NaN or infinity cannot be quantized. Check where it came from.")
    return QuantizedArray(codes, scales, weight.shape[-1], chosen)
