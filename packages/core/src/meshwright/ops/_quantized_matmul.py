"""The matmul with a quantized weight."""

from collections.abc import Iterator

from meshwright.arrays import Array, namespace, widen
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import LENGTH, Normal, checked_on
from meshwright.quantized import QuantizedArray, in_format_of

OP = Op("quantized_matmul", {"x": ("...", "in"), "weight": ("out", "in"), "output": ("...", "out")})


def quantized_matmul(x: Array, weight: QuantizedArray, *, implementation: str | None = None) -> Array:
    """Matmul with a quantized weight: x @ weight.T. Only `x` has a gradient.

    Args:
        x: (..., in).
        weight: (out, in), from `meshwright.quantize`. It is dequantized to the dtype of `x`.
        implementation: A kernel's name. By default, the best that can serve the call.
    """
    if not isinstance(weight, QuantizedArray):
        raise OP.error(f"the weight must come from meshwright.quantize, and this is {type(weight).__name__}.")
    OP.check_arrays(x, weight.codes, weight.scales)
    if len(weight.shape) != 2 or x.ndim == 0 or x.shape[-1] != weight.in_features:
        raise OP.error(f"x must be (..., in) and the weight (out, in), not {tuple(x.shape)} and {weight.shape}.")
    return OP.run(implementation, {weight.quantizer.name: True}, x, weight)


def reference(x: Array, weight: QuantizedArray) -> Array:
    xp = namespace(x)
    dense = xp.stop_gradient(weight.dequantize_without_kernel(x.dtype))
    return xp.astype(widen(x) @ widen(dense).T, x.dtype)


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    for rows in (3, LENGTH):
        weight = in_format_of(call, normal(80, call.width))
        yield Sample(quantized_matmul, {"x": normal(rows, call.width)}, {"weight": weight})
