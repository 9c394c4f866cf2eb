"""Matmuls with a quantized weight, a stack of experts, or FP8 matrices. They share one kernel."""

import math
from typing import Any, NamedTuple

from meshwright import QuantizedArray
from meshwright.arrays import Array, dtype_name, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.quantized import parts_of
from meshwright_kernels_gpu.kernels.grids import ceil_div
from meshwright_kernels_gpu.kernels.matmul.kernels import (
    Problem,
    add_splits,
    expand,
    expand_adapted,
    multiply,
    weight_gradient,
    zero_rows,
)
from meshwright_kernels_gpu.kernels.matrices import Matrix, describe_matrix
from meshwright_kernels_gpu.launching import Output, chip_of, launch
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned

# With so few rows, the time is that of reading the weight.
_FEW_ROWS = 32
# Up to so many rows, several programs may share each sum (split-K).
_MAX_SPLIT_K_ROWS = 128
_DEQUANTIZE_TILE = Tile(rows=32, columns=256, depth=0, warps=4, stages=1)


class _Options(NamedTuple):
    """The weight's quantizer, or "", and its block size and columns. An FP8 matmul has its result's `dtype`."""

    quantizer: str
    block: int
    width: int
    dtype: str = ""


def quantized_matmul(x: Array, weight: QuantizedArray) -> Array:
    weight_format, arrays = parts_of(weight)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = _MATMUL(_Options(*weight_format, weight.in_features), rows, *arrays, None)[0]
    return y.reshape(*x.shape[:-1], weight.shape[0])


def grouped_matmul(x: Array, weight: Array | QuantizedArray, sizes: Array) -> Array:
    if not isinstance(weight, QuantizedArray):
        weight = namespace(x).astype(weight, x.dtype, copy=False)
    weight_format, arrays = parts_of(weight)
    return _MATMUL(_Options(*weight_format, weight.shape[2]), x, *arrays, sizes)[0]


def scaled_matmul(a: Array, b: Array, a_scales: Array, b_scales: Array, *, dtype: str) -> Array:
    return _SCALED(_Options("", 0, a.shape[1], dtype), a, b, b_scales, a_scales, None)[0]


def dequantize(
    like: Array, *weights: Array | QuantizedArray, adapter: tuple[Array, Array, float] | None = None
) -> Array:
    """Concatenate the weights into one dense matrix, with the width and dtype of `like`.

    An `adapter` is (A, B, scale), and is added to the one weight.
    """
    xp = namespace(like)
    if adapter is not None:
        return xp.stop_gradient(_dequantize_with_adapter(like, weights[0], *adapter))
    dense_weights = []
    for weight in weights:
        (quantizer, block_size), arrays = parts_of(weight)
        if quantizer:
            matrix = describe_matrix(quantizer, block_size, like.shape[1], arrays[0], arrays[1], like)
            dense_weights.append(_launch_expand(matrix, _DEQUANTIZE_TILE, arrays, like.dtype))
        else:
            dense_weights.append(xp.astype(weight, like.dtype))
    return xp.stop_gradient(xp.concat(dense_weights) if len(dense_weights) > 1 else dense_weights[0])


def zero_rows_after(y: Array, ends: Array) -> Array:
    """Zero the rows of `y` from `ends[-1]` on, in place, without reading the others. It is for PyTorch on a GPU."""
    sizes = {"rows": y.shape[0], "GROUPS": int(ends.shape[0]), "WIDTH": int(y.shape[1])}
    reused = {0: 0}
    return launch(zero_rows, [y, ends], [Output(y.shape, y.dtype)], (256,), reused, **sizes)[0]


def _launch_expand(matrix: Matrix, tile: Tile, arrays: Any, dtype: Any) -> Array:
    height = int(arrays[0].shape[0])
    grid = ceil_div(height, tile.rows), ceil_div(matrix.width, tile.columns)
    constants = {"height": height, "M": matrix, "ROWS": tile.rows, "COLUMNS": tile.columns} | tile.options
    return launch(expand, arrays, [Output((height, matrix.width), dtype)], grid, **constants)[0]


def _dequantize_with_adapter(like: Array, weight: QuantizedArray, a: Array, b: Array, scale: float) -> Array:
    weight_format, arrays = parts_of(weight)
    matrix = describe_matrix(*weight_format, like.shape[1], arrays[0], arrays[1], like)
    height = int(weight.shape[0])

    def run(tile: Tile, *inputs: Array) -> list[Array]:
        grid = ceil_div(matrix.width, tile.columns), ceil_div(height, tile.rows)
        sizes = {"M": matrix, "RANK": int(a.shape[0]), "ROWS": tile.rows, "COLUMNS": tile.columns}
        outputs = [Output((height, matrix.width), like.dtype)]
        return launch(expand_adapted, inputs, outputs, grid, height=height, scale=float(scale), **sizes, **tile.options)

    return run_tuned("dequantize_adapted", "all", (weight_format, dtype_name(like)), run, *arrays, a, b)[0]


def _tiles_entry(options: _Options, rows: int, groups: int) -> tuple[str, str]:
    """The kernel's name and variant in `tiles.toml`."""
    if options.dtype:
        return "scaled_matmul", "all"
    if groups:
        return "grouped_matmul", "all"
    if rows <= _FEW_ROWS:
        return "matmul_few_rows", "all"
    return "matmul", "some" if rows <= _MAX_SPLIT_K_ROWS else "all"


def _count_splits(x: Array, tile: Tile, programs: int) -> int:
    """How many programs share each sum, so that every processor has work."""
    steps = ceil_div(int(x.shape[1]), tile.depth)
    steps_per_split = max(4, ceil_div(steps * int(programs), 4 * chip_of(x).processors))
    return ceil_div(steps, steps_per_split)


def _multiply(options: _Options, *arrays: Array, backward: bool = False) -> list[Array]:
    """`x @ weight.T`, or if `backward`, `x @ weight`. For FP8, the scale table's place holds the scales of x."""
    x, codes, scales, _, group_sizes = arrays
    matrix = describe_matrix(options.quantizer, options.block, options.width, codes, scales, x)
    rows = x.shape[0]
    groups = 0 if group_sizes is None else int(group_sizes.shape[0])
    height = int(codes.shape[-2])
    columns = matrix.width if backward else height
    dtype = options.dtype or x.dtype
    name, variant = _tiles_entry(options, rows, groups)

    def run(tile: Tile, *arrays: Array) -> list[Array]:
        if not tile.depth:  # This tile only dequantizes, and leaves the matmul to the framework.
            dense = _launch_expand(matrix, tile, arrays[1:4], dtype)
            return [arrays[0] @ (dense if backward else dense.T)]
        # A group's last tile may be part empty.
        programs = (ceil_div(rows, tile.rows) + groups) * ceil_div(columns, tile.columns)
        may_split = name.startswith("matmul") and 0 < rows <= _MAX_SPLIT_K_ROWS
        splits = _count_splits(x, tile, programs) if may_split else 1
        output = Output((rows, columns), dtype, zeroed=bool(groups))
        results = launch(
            multiply,
            arrays,
            [output if splits == 1 else Output((splits, rows, columns), "float32")],
            (programs if rows else 0, splits),
            rows=rows,
            M=matrix,
            P=Problem(height, groups, splits, backward, scaled=bool(options.dtype)),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth,
            **matrix.options(tile),
        )
        if splits == 1:
            return results
        size = rows * columns
        return launch(add_splits, results, [output], (ceil_div(size, 512),), size=size, SPLITS=splits, BLOCK=512)

    return list(run_tuned(name, variant, (options, backward), run, *arrays))


def _backward(options: _Options, wanted: tuple[bool, ...], grad_output: Array, x: Array, *weight: Array) -> list[Array]:
    dx = _multiply(options, grad_output, *weight, backward=True)[0] if wanted[0] else None
    if not wanted[1]:
        return [dx]
    experts, _, _, group_sizes = weight  # Only a dense stack of experts trains.
    groups, height, width = map(int, experts.shape)

    def run(tile: Tile, *inputs: Array) -> list[Array]:
        grid = ceil_div(height, tile.rows) * ceil_div(width, tile.columns), groups
        constants = {"GROUPS": groups, "HEIGHT": height, "WIDTH": width, "ROWS": tile.rows, "COLUMNS": tile.columns}
        constants |= {"DEPTH": tile.depth} | tile.options
        outputs = [Output(experts.shape, experts.dtype)]
        return launch(weight_gradient, inputs, outputs, grid, rows=x.shape[0], **constants)

    (d_experts,) = run_tuned("grouped_matmul_backward", "all", None, run, grad_output, x, group_sizes)
    return [dx, d_experts]


def _save_for_backward(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    """Only a weight that trains needs the input."""
    return (arrays[0] if wanted[1] else None, *arrays[1:])


_MATMUL = CustomVJP("matmul", _Options, _multiply, _backward, _save_for_backward)
_SCALED = CustomVJP("scaled_matmul", _Options, _multiply)
