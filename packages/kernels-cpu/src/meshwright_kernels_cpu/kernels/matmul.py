"""Matmuls with a quantized weight, and the dequantizing that the larger ones begin with."""

import math
from typing import Any, NamedTuple

import numpy as np

from meshwright import QuantizedArray
from meshwright.arrays import Array, dtype_name, framework_of, namespace, widen
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.quantized import parts_of
from meshwright_kernels_cpu.kernels.inputs import as_rows
from meshwright_kernels_cpu.kernels.weights import flatten_weights, weight_numbers
from meshwright_kernels_cpu.launching import Output, backend, launch

# With more rows, the weight is dequantized for the framework's own matmul.
_MAX_FUSED_ROWS = 64
# The most elements that are dequantized at once. Larger arrays leave the cache, and glibc maps each of them anew.
_CHUNK_ELEMENTS = 2**22
# XLA's handler takes only so many.
_MAX_WEIGHTS = 16


class _Options(NamedTuple):
    """`formats` has each weight's quantizer and block size, as in "nf4:64,:0". A custom op takes no lists."""

    formats: str
    width: int
    dtype: str


def dequantize(like: Array, *weights: Array | QuantizedArray) -> Array:
    """Concatenate the weights into one dense matrix, with the width and dtype of `like`."""
    if len(weights) > _MAX_WEIGHTS:
        first_group = dequantize(like, *weights[:_MAX_WEIGHTS])
        return dequantize(like, first_group, *weights[_MAX_WEIGHTS:])
    formats, arrays = flatten_weights(weights)
    options = _Options(formats, like.shape[1], dtype_name(like))
    if isinstance(like, np.ndarray):
        return _dequantize(options, *arrays)[0]
    return _DEQUANTIZE(options, *arrays)[0]


def _dequantize(options: _Options, *arrays: Array) -> list[Array]:
    """`arrays` has each weight's codes, scales, and scale table or zero points, in turn."""
    height = sum(codes.shape[0] for codes in arrays[::3])
    output = Output((height, options.width), getattr(namespace(arrays[0]), options.dtype))
    return launch(
        "dequantize", arrays, [output], len(arrays) // 3, *weight_numbers(options.formats, options.width, *arrays)
    )


def quantized_matmul(x: Array, weight: QuantizedArray) -> Array:
    (name, block_size), arrays = parts_of(weight)
    options = _Options(f"{name}:{block_size}", weight.in_features, dtype_name(x))
    return _MATMUL(options, x, *arrays)[0]


def _forward(options: _Options, x: Array, *weight: Array) -> list[Array]:
    if math.prod(x.shape[:-1]) > _MAX_FUSED_ROWS:
        chunks = _weight_chunks(options, x, weight)
        outputs = [_dense_matmul(x, _dequantize(options, *chunk)[0]) for _, chunk in chunks]
        return [namespace(x).concat(outputs, axis=-1) if len(outputs) > 1 else outputs[0]]
    output = Output((*x.shape[:-1], weight[0].shape[0]), x.dtype)
    return launch(
        "multiply", (x, *weight), [output], *weight_numbers(options.formats, options.width, *weight), as_rows=True
    )


def _backward(options: _Options, wanted: tuple[bool, ...], grad_output: Array, *weight: Array) -> list[Array]:
    xp = namespace(grad_output)
    grad_matrix = as_rows(grad_output)
    dx = None
    for features, chunk in _weight_chunks(options, grad_output, weight):
        (dense,) = _dequantize(options, *chunk)
        if dx is None:
            dx = xp.gemm(grad_matrix[:, features], dense)
        else:
            dx = xp.gemm_add(widen(dx), grad_matrix[:, features], dense)
    dx = xp.astype(dx, grad_output.dtype, copy=False)
    return [dx.reshape(*grad_output.shape[:-1], options.width)]


def _weight_chunks(options: _Options, x: Array, weight: tuple[Array, ...]) -> list[tuple[slice, tuple[Array, ...]]]:
    """Runs of the weight's rows, to be multiplied with `x`. XLA has its memory in advance, so it takes all at once."""
    framework = framework_of(x)
    codes, scales, table = backend(framework).schedule_after(x, weight)
    height = len(codes) or 1
    step = height if framework == "jax" else max(512, _CHUNK_ELEMENTS // int(options.width) // 64 * 64)
    runs = [slice(start, start + step) for start in range(0, height, step)]
    has_zero_points = table is not None and table.ndim == 2
    return [(rows, (codes[rows], scales[rows], table[rows] if has_zero_points else table)) for rows in runs]


def _dense_matmul(x: Array, weight: Array) -> Array:
    xp = namespace(x)
    y = xp.gemm(as_rows(x), weight, "nt")
    y = xp.astype(y, x.dtype, copy=False)
    return y.reshape(*x.shape[:-1], len(weight))


def _save_for_backward(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    """The weight is frozen, so the input is not needed."""
    return tuple(arrays[1:])


_DEQUANTIZE = CustomVJP("cpu_dequantize", _Options, _dequantize)
_MATMUL = CustomVJP("cpu_matmul", _Options, _forward, _backward, _save_for_backward)
