"""The short convolution, in one pass each way. The backward pass keeps only the inputs."""

import math
from typing import NamedTuple

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_cpu.kernels.inputs import in_dtype, in_supported_float
from meshwright_kernels_cpu.launching import Output, launch


class _Options(NamedTuple):
    has_silu: bool


def short_convolution(
    x: Array, weight: Array, bias: Array | None, segment_ids: Array | None, *, activation: str | None
) -> Array:
    taps = namespace(x).flip(in_dtype(weight, "float32").T, axis=0)
    options = _Options(activation == "silu")
    return _CONVOLUTION(options, x, taps, in_supported_float(bias), in_dtype(segment_ids, "int32"))[0]


def _forward(options: _Options, x: Array, *others: Array) -> list[Array]:
    return launch("short_convolution", (x, *others), [Output(x.shape, x.dtype)], *options)


def _backward(options: _Options, wanted: tuple[bool, ...], grad_output: Array, *inputs: Array) -> list[Array]:
    x, taps, bias, _ = inputs
    xp = namespace(x)
    size, channels = taps.shape
    # Each task sums the gradients of the taps and the bias over its own tokens, and computes a few more at its edge.
    tasks = max(1, min(math.prod(x.shape) >> 15, x.shape[0] * x.shape[1] // (8 * size), 64))
    sums_output = Output((tasks, size + 1, channels), xp.float32) if any(wanted[1:]) else None
    outputs = Output(x.shape, x.dtype), sums_output
    dx, sums = launch("short_convolution_backward", (*inputs, grad_output), outputs, *options, tasks)
    d_taps = xp.sum(sums[:, :size], axis=0) if wanted[1] else None
    d_bias = xp.astype(xp.sum(sums[:, size], axis=0), bias.dtype) if wanted[2] else None
    return [dx, d_taps, d_bias]


_CONVOLUTION = CustomVJP("cpu_short_convolution", _Options, _forward, _backward)
