"""Linear layers' matmuls in bf16, or for f32 in 16-bit integers. Weights are read as stored, a panel at a time."""

from collections.abc import Sequence
from typing import Any

from meshwright import QuantizedArray
from meshwright.arrays import Array, namespace
from meshwright_kernels_cpu.kernels.inputs import as_constants, in_supported_float
from meshwright_kernels_cpu.kernels.weights import flatten_weights, weight_numbers
from meshwright_kernels_cpu.launching import Output, launch
from meshwright_kernels_cpu.support import FORMATS


def fused_linear(
    x: Array, *weights: Array | QuantizedArray, adapters: Sequence[Any], dtype: Any = None
) -> tuple[Array, ...]:
    """`adapters` has each weight's A, B and scale, or None. `dtype` is that of the layers' outputs."""
    formats, parts = flatten_weights([_readable(weight) for weight in weights])
    inputs = [x]
    scales = []
    total_rank = 0
    for index, adapter in enumerate(adapters):
        a, b, scale = adapter or (None, None, 0.0)
        inputs += [*parts[3 * index : 3 * index + 3], in_supported_float(a), in_supported_float(b)]
        scales.append(scale)
        total_rank += 0 if a is None else len(a)
    outputs = [Output((len(x), weight.shape[0]), dtype or x.dtype) for weight in weights]
    outputs.append(Output((len(x), total_rank), x.dtype))
    numbers = weight_numbers(formats, x.shape[1], *parts)
    return tuple(launch("fused_linear", as_constants(inputs), outputs, len(weights), *numbers, *scales))


def fused_linear_backward(*layers: Array | QuantizedArray, dtype: Any = None) -> Array:
    """`layers` has each one's `grad_output` and weight in turn."""
    grad_outputs: Sequence[Array] = layers[::2]
    formats, parts = flatten_weights([_readable(weight) for weight in layers[1::2]])
    inputs = []
    for index, dy in enumerate(grad_outputs):
        inputs += [dy, *parts[3 * index : 3 * index + 3]]
    width = layers[1].shape[1]
    output = Output((len(grad_outputs[0]), width), dtype or grad_outputs[0].dtype)
    numbers = weight_numbers(formats, width, *parts)
    return launch("fused_linear_backward", as_constants(inputs), [output], len(grad_outputs), *numbers)[0]


def weight_gradient(dy: Array, x: Array) -> Array:
    output = Output((dy.shape[1], x.shape[1]), namespace(x).float32)
    return launch("weight_gradient", as_constants((dy, x)), [output])[0]


def _readable(weight: Array | QuantizedArray) -> Array | QuantizedArray:
    """The weight in a format that the library reads."""
    if not isinstance(weight, QuantizedArray):
        return in_supported_float(weight)
    return weight if weight.quantizer.name in FORMATS else in_supported_float(weight.dequantize_without_kernel())
