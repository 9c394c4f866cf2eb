"""Matmuls with a quantized weight, and the dequantizing that the larger ones begin with."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from meshwright import QuantizedArray, UsageError
from meshwright.arrays import Array, dtype_name, framework_of, namespace, widen
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.quantized import four_bit_levels, parts_of
from meshwright_kernels_cpu.kernels.inputs import as_rows
from meshwright_kernels_cpu.launching import Output, backend, launch
from meshwright_kernels_cpu.support import FORMATS, FOUR_BIT, ZERO_POINTS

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
    described = [parts_of(weight) for weight in weights]
    formats = ",".join([f"{name}:{block_size}" for (name, block_size), _ in described])
    arrays = [x for _, parts in described for x in parts]
    options = _Options(formats, like.shape[1], dtype_name(like))
    if isinstance(like, np.ndarray):
        return _dequantize(options, *arrays)[0]
    return _DEQUANTIZE(options, *arrays)[0]


def _dequantize(options: _Options, *arrays: Array) -> list[Array]:
    """`arrays` has each weight's codes, scales, and scale table or zero points, in turn."""
    height = sum(codes.shape[0] for codes in arrays[::3])
    output = Output((height, options.width), getattr(namespace(arrays[0]), options.dtype))
    return launch("dequantize", arrays, [output], len(arrays) // 3, *_weight_numbers(options, *arrays))


def _weight_numbers(options: _Options, *arrays: Array) -> tuple[float, ...]:
    """The scalar fields of each `Weight` of weights.h. The library trusts the shapes, so they are checked here."""
    specs = tuple([x if x is None else (x.shape, x.dtype) for x in arrays])
    try:
        return _checked_weight_numbers(options.formats, options.width, specs)
    except TypeError:  # The sizes are a compiler's symbols, and nothing will run.
        return ()


@cache
def _checked_weight_numbers(formats: str, width: int, specs: tuple[Any, ...]) -> tuple[float, ...]:
    numbers: list[float] = []
    for index, weight_format in enumerate(formats.split(",")):
        name, size = weight_format.split(":")
        block_size = int(size) or width
        parts = [_plain_spec(spec) for spec in specs[3 * index : 3 * index + 3]]
        if not _parts_fit(parts, name, width, block_size):
            raise UsageError(
                f"A {name or 'dense'} weight of {width} inputs cannot have the parts {parts}. "
                "Make it with meshwright.quantize, and cut it only between blocks."
            )
        format_code = FORMATS.get(name, 0)
        levels = four_bit_levels(name) if format_code == FOUR_BIT else [0] * 16
        numbers += [format_code + ZERO_POINTS.get(name, 0), block_size, *levels]
    return tuple(numbers)


def _plain_spec(spec: Any) -> tuple[tuple[int, ...], str] | None:
    """A shape and a dtype as a tuple and a name, whatever the framework."""
    if spec is None:
        return None
    shape, dtype = spec
    return tuple(shape), str(dtype).removeprefix("torch.")


def _parts_fit(parts: list[Any], quantizer: str, width: int, block_size: int) -> bool:
    """Whether the shapes and dtypes of its three arrays are those of such a weight."""
    (codes_shape, codes_dtype), scales, table = parts
    height = codes_shape[0]
    blocks = -(-width // block_size)
    codes_per_byte = 2 if FORMATS.get(quantizer) == FOUR_BIT else 1
    if codes_shape != (height, blocks * block_size // codes_per_byte):
        return False
    if not quantizer:
        return True
    if quantizer in ZERO_POINTS:
        by_block = [((height, blocks), "float32"), ((height, blocks), "int8")]
        return [scales, table] == by_block and bool(codes_dtype.endswith("int8"))
    scales_fit = scales == ((height, blocks), "uint8" if table else "float32")
    table_fits = table in (None, ((256,), "float32"))
    return bool(scales_fit and table_fits and codes_dtype.endswith("int8"))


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
    return launch("multiply", (x, *weight), [output], *_weight_numbers(options, *weight), as_rows=True)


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
