"""Products with a quantized weight, and the dequantizing that the larger ones begin with."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from meshwright import QuantizedArray, UsageError
from meshwright.arrays import Array, dtype_name, framework_of, namespace, widen
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.quantized import four_bit_levels, parts_of
from meshwright_kernels_cpu.kernels.inputs import as_rows
from meshwright_kernels_cpu.launching import Output, half_of, launch
from meshwright_kernels_cpu.support import FORMATS

# With more rows, the weight is expanded for the framework's own product.
_FEW_ROWS = 64
# The most weights that are expanded at once. Larger arrays leave the cache, and glibc maps each of them anew.
_PIECE = 2**22
# XLA's handler takes only so many.
_WEIGHTS_AT_ONCE = 16


class _Options(NamedTuple):
    """`formats` has each weight's quantizer and block size, as in "nf4:64,:0". A custom op takes no lists."""

    formats: str
    width: int
    dtype: str


def dequantize(like: Array, *weights: Array | QuantizedArray) -> Array:
    if len(weights) > _WEIGHTS_AT_ONCE:
        return dequantize(like, dequantize(like, *weights[:_WEIGHTS_AT_ONCE]), *weights[_WEIGHTS_AT_ONCE:])
    described = [parts_of(weight) for weight in weights]
    formats = ",".join([f"{name}:{block}" for (name, block), _ in described])
    arrays = [x for _, parts in described for x in parts]
    options = _Options(formats, like.shape[1], dtype_name(like))
    return (_dequantize if isinstance(like, np.ndarray) else _DEQUANTIZE)(options, *arrays)[0]


def _dequantize(options: _Options, *arrays: Array) -> list[Array]:
    shape = sum(x.shape[0] for x in arrays[::3]), options.width
    output = Output(shape, getattr(namespace(arrays[0]), options.dtype))
    return launch("dequantize", arrays, [output], len(arrays) // 3, *_numbers(options, *arrays))


def _numbers(options: _Options, *arrays: Array) -> tuple[float, ...]:
    """Those of each `Weight`. The library trusts the shapes, so they are checked here."""
    shapes = tuple([x if x is None else (x.shape, x.dtype) for x in arrays])
    try:
        return _checked_numbers(options.formats, options.width, shapes)
    except TypeError:  # The sizes are a compiler's symbols, and nothing will run.
        return ()


@cache
def _checked_numbers(formats: str, width: int, shapes: tuple[Any, ...]) -> tuple[float, ...]:
    numbers: list[float] = []
    for i, (name, size) in enumerate(each.split(":") for each in formats.split(",")):
        parts: Any = [it and (tuple(it[0]), str(it[1]).removeprefix("torch.")) for it in shapes[3 * i : 3 * i + 3]]
        (codes, stored), scales, table = parts
        kind = FORMATS.get(name, 0)
        block = int(size) or width
        blocks = -(-width // block)
        wanted: list[Any] = [(codes[0], blocks * block // (1 + (kind == 1)))]
        if name:
            wanted += [((codes[0], blocks), "uint8" if table else "float32"), table and ((256,), "float32"), True]
        if wanted != [codes, *(scales, table, stored.endswith("int8")) * bool(name)]:
            raise UsageError(
                f"A {name or 'dense'} weight of {width} inputs cannot have the parts {parts}. "
                "Make it with meshwright.quantize, and cut it only between blocks."
            )
        numbers += [kind, block, *(four_bit_levels(name) if kind == 1 else [0] * 16)]
    return tuple(numbers)


def quantized_matmul(x: Array, weight: QuantizedArray) -> Array:
    (name, block), arrays = parts_of(weight)
    return _PRODUCT(_Options(f"{name}:{block}", weight.in_features, dtype_name(x)), x, *arrays)[0]


def _multiply(options: _Options, x: Array, *weight: Array) -> list[Array]:
    if math.prod(x.shape[:-1]) > _FEW_ROWS:
        pieces = _pieces(options, *half_of(x).after(x, weight))
        parts = [_with_dense(x, _dequantize(options, *it)[0]) for _, it in pieces]
        return [namespace(x).concat(parts, axis=-1) if len(parts) > 1 else parts[0]]
    output = Output((*x.shape[:-1], weight[0].shape[0]), x.dtype)
    return launch("multiply", (x, *weight), [output], *_numbers(options, *weight), as_rows=True)


def _backward(options: _Options, wanted: tuple[bool, ...], dy: Array, *weight: Array) -> list[Array]:
    xp = namespace(dy)
    half = half_of(dy)
    slopes = as_rows(dy)
    dx = None
    for part, piece in _pieces(options, *half.after(dy, weight)):
        (dense,) = _dequantize(options, *piece)
        dx = xp.gemm(slopes[:, part], dense) if dx is None else xp.gemm_add(widen(dx), slopes[:, part], dense)
    return [xp.astype(dx, dy.dtype, copy=False).reshape(*dy.shape[:-1], options.width)]


def _pieces(options: _Options, codes: Array, scales: Array, table: Array) -> list[tuple[slice, tuple[Array, ...]]]:
    """Runs of the weight's rows. XLA has its memory in advance, so it takes all at once."""
    count = len(codes) or 1
    step = count if framework_of(codes) == "jax" else max(512, _PIECE // int(options.width) // 64 * 64)
    parts = [slice(start, start + step) for start in range(0, count, step)]
    return [(part, (codes[part], scales[part], table)) for part in parts]


def _with_dense(x: Array, weight: Array) -> Array:
    xp = namespace(x)
    return xp.astype(xp.gemm(as_rows(x), weight, "nt"), x.dtype, copy=False).reshape(*x.shape[:-1], len(weight))


def _keep(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return tuple(arrays[1:])


_DEQUANTIZE = CustomVJP("cpu_dequantize", _Options, _dequantize)
_PRODUCT = CustomVJP("cpu_matmul", _Options, _multiply, _backward, _keep)
