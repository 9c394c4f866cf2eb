"""Products with a quantized weight, a stack of experts, or FP8 matrices. They share one kernel."""

import math
from typing import Any, NamedTuple

from meshwright import QuantizedArray
from meshwright.arrays import Array, dtype_name, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.quantized import parts_of
from meshwright_kernels_gpu.kernels.grids import ceil_div
from meshwright_kernels_gpu.kernels.matmul.kernels import (
    Product,
    add_splits,
    expand,
    expand_adapted,
    multiply,
    weight_gradient,
    zero_rows,
)
from meshwright_kernels_gpu.kernels.matrices import Matrix, describe
from meshwright_kernels_gpu.launching import Output, chip_of, launch
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import tiled

# With so few rows, the time is that of reading the weight.
_FEW_ROWS = 32
_MOST_ROWS_THAT_SPLIT = 128
_EXPANDING = Tile(rows=32, columns=256, depth=0, warps=4, stages=1)


class _Options(NamedTuple):
    """The weight's quantizer, or "", and its block size and columns. A product of FP8 has a `dtype`."""

    quantizer: str
    block: int
    width: int
    dtype: str = ""


def quantized_matmul(x: Array, weight: QuantizedArray) -> Array:
    kind, arrays = parts_of(weight)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return _PRODUCT(_Options(*kind, weight.in_features), rows, *arrays, None)[0].reshape(*x.shape[:-1], weight.shape[0])


def grouped_matmul(x: Array, weight: Array | QuantizedArray, sizes: Array) -> Array:
    is_dense = not isinstance(weight, QuantizedArray)
    kind, arrays = parts_of(namespace(x).astype(weight, x.dtype, copy=False) if is_dense else weight)
    return _PRODUCT(_Options(*kind, weight.shape[2]), x, *arrays, sizes)[0]


def scaled_matmul(a: Array, b: Array, a_scales: Array, b_scales: Array, *, dtype: str) -> Array:
    return _SCALED(_Options("", 0, a.shape[1], dtype), a, b, b_scales, a_scales, None)[0]


def dequantize(
    like: Array, *weights: Array | QuantizedArray, adapter: tuple[Array, Array, float] | None = None
) -> Array:
    xp = namespace(like)
    parts = []
    if adapter is not None:
        return xp.stop_gradient(_adapted(like, weights[0], *adapter))
    for weight in weights:
        kind, arrays = parts_of(weight)
        matrix = describe(*kind, like.shape[1], arrays[0], arrays[1], like)
        parts.append(_expanded(matrix, _EXPANDING, arrays, like.dtype) if kind[0] else xp.astype(weight, like.dtype))
    return xp.stop_gradient(xp.concat(parts) if len(parts) > 1 else parts[0])


def with_zeros_after(y: Array, ends: Array) -> Array:
    """`y`, on a GPU in PyTorch, whose rows from `ends[-1]` on are set to zero in place. The others are not read."""
    sizes = {"rows": y.shape[0], "GROUPS": int(ends.shape[0]), "WIDTH": int(y.shape[1])}
    return launch(zero_rows, [y, ends], [Output(y.shape, y.dtype)], (256,), {0: 0}, **sizes)[0]


def _expanded(matrix: Matrix, tile: Tile, arrays: Any, dtype: Any) -> Array:
    height = int(arrays[0].shape[0])
    grid = ceil_div(height, tile.rows), ceil_div(matrix.width, tile.columns)
    sizes = {"height": height, "M": matrix, "ROWS": tile.rows, "COLUMNS": tile.columns} | tile.options
    return launch(expand, arrays, [Output((height, matrix.width), dtype)], grid, **sizes)[0]


def _adapted(like: Array, weight: QuantizedArray, a: Array, b: Array, scale: float) -> Array:
    kind, arrays = parts_of(weight)
    matrix = describe(*kind, like.shape[1], arrays[0], arrays[1], like)
    height = int(weight.shape[0])

    def run(tile: Tile, *inputs: Array) -> list[Array]:
        grid = ceil_div(matrix.width, tile.columns), ceil_div(height, tile.rows)
        sizes = {"M": matrix, "RANK": int(a.shape[0]), "ROWS": tile.rows, "COLUMNS": tile.columns}
        outputs = [Output((height, matrix.width), like.dtype)]
        return launch(expand_adapted, inputs, outputs, grid, height=height, scale=float(scale), **sizes, **tile.options)

    return tiled("dequantize_adapted", "all", (kind, dtype_name(like)), run, *arrays, a, b)[0]


def _multiply(options: _Options, *arrays: Array, backward: bool = False) -> list[Array]:
    """x times the weight's transpose, or `backward` times the weight. For FP8, the table holds the scales of x."""
    x, codes, scales, _, sizes = arrays
    matrix = describe(options.quantizer, options.block, options.width, codes, scales, x)
    rows = x.shape[0]
    groups = 0 if sizes is None else int(sizes.shape[0])
    height = int(codes.shape[-2])
    columns = matrix.width if backward else height
    dtype = options.dtype or x.dtype
    name = "scaled_matmul" if options.dtype else "grouped_matmul" if groups else "matmul"
    name = "matmul_few_rows" if name == "matmul" and rows <= _FEW_ROWS else name

    def run(tile: Tile, *arrays: Array) -> list[Array]:
        if not tile.depth:
            dense = _expanded(matrix, tile, arrays[1:4], dtype)
            return [arrays[0] @ (dense if backward else dense.T)]
        # A group's last tile may be part empty.
        programs = (ceil_div(rows, tile.rows) + groups) * ceil_div(columns, tile.columns)
        splits = 1
        if name.startswith("matmul") and 0 < rows <= _MOST_ROWS_THAT_SPLIT:
            # Several programs share each sum, so that every processor has some.
            steps = ceil_div(int(x.shape[1]), tile.depth)
            splits = ceil_div(steps, max(4, ceil_div(steps * int(programs), 4 * chip_of(x).processors)))
        product = Product(height, groups, splits, backward, bool(options.dtype))
        output = Output((rows, columns), dtype, zeroed=bool(groups))
        constants: dict[str, Any] = {"M": matrix, "P": product, "ROWS": tile.rows, "COLUMNS": tile.columns}
        constants |= {"DEPTH": tile.depth} | matrix.options(tile)
        parts = output if splits == 1 else Output((splits, rows, columns), "float32")
        found = launch(multiply, arrays, [parts], (programs if rows else 0, splits), rows=rows, **constants)
        if splits == 1:
            return found
        size = rows * columns
        return launch(add_splits, found, [output], (ceil_div(size, 512),), size=size, SPLITS=splits, BLOCK=512)

    variant = "some" if name == "matmul" and rows <= _MOST_ROWS_THAT_SPLIT else "all"
    return list(tiled(name, variant, (options, backward), run, *arrays))


def _backward(options: _Options, wanted: tuple[bool, ...], dy: Array, x: Array, *weight: Array) -> list[Array]:
    dx = _multiply(options, dy, *weight, backward=True)[0] if wanted[0] else None
    if not wanted[1]:
        return [dx]
    stack = weight[0]
    sizes = weight[3]
    groups, height, width = map(int, stack.shape)

    def run(tile: Tile, *inputs: Array) -> list[Array]:
        grid = ceil_div(height, tile.rows) * ceil_div(width, tile.columns), groups
        constants = {"GROUPS": groups, "HEIGHT": height, "WIDTH": width, "ROWS": tile.rows, "COLUMNS": tile.columns}
        constants |= {"DEPTH": tile.depth} | tile.options
        return launch(weight_gradient, inputs, [Output(stack.shape, stack.dtype)], grid, rows=x.shape[0], **constants)

    return [dx, *tiled("grouped_matmul_backward", "all", None, run, dy, x, sizes)]


def _keep(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    """Only a weight that trains needs the input."""
    return (arrays[0] if wanted[1] else None, *arrays[1:])


_PRODUCT = CustomVJP("matmul", _Options, _multiply, _backward, _keep)
_SCALED = CustomVJP("scaled_matmul", _Options, _multiply)
