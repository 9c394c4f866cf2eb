"""Matmuls with a dense weight, a quantized one, or a stack of experts of either kind. They share two kernels."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from meshwright import QuantizedArray
from meshwright.arrays.jax import match_varying_axes
from meshwright_kernels_tpu import blocks
from meshwright_kernels_tpu.blocks import LANES, ceil_div, fit_block, rounded_up
from meshwright_kernels_tpu.jax.groups import group_and_block, list_visits, rows_of_group
from meshwright_kernels_tpu.jax.launching import Refs, dot, launch, padded, vmem_budget
from meshwright_kernels_tpu.jax.matrices import Format, block_scales


class _Problem(NamedTuple):
    """A weight is stored (groups, height, width). The matmul is `x @ weight.T`, or with `sums_height`, `x @ weight`."""

    name: str
    format: Format | None
    height: int
    width: int
    sums_height: bool = False


def matmul(x: Array, weight: Array, *, transposed: bool) -> Array:
    problem = _Problem("matmul", None, weight.shape[0], weight.shape[1], transposed)
    return _apply(problem, x, weight.astype(x.dtype)[None], None, None)


def quantized_matmul(x: Array, weight: QuantizedArray) -> Array:
    problem = _Problem("quantized_matmul", Format.of(weight), weight.shape[0], weight.shape[1])
    return _apply(problem, x, weight.codes[None], block_scales(weight)[None], None)


def grouped_matmul(x: Array, weight: Array | QuantizedArray, sizes: Array) -> Array:
    problem = _Problem("grouped_matmul", None, weight.shape[1], weight.shape[2])
    if isinstance(weight, QuantizedArray):
        return _apply(problem._replace(format=Format.of(weight)), x, weight.codes, block_scales(weight), sizes)
    return _apply(problem, x, weight.astype(x.dtype), None, sizes)


def _apply(problem: _Problem, x: Array, weight: Array, scales: Array | None, group_sizes: Array | None) -> Array:
    """Multiply an `x` with any leading axes."""
    shape = *x.shape[:-1], problem.width if problem.sums_height else problem.height
    if not x.size or not weight.size:
        return jnp.zeros(shape, x.dtype)
    arrays = [x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight, scales, group_sizes]
    return _differentiable(problem, *match_varying_axes(arrays, arrays)).reshape(shape)


def _block_sizes(problem: _Problem, x: Array) -> tuple[int, int, int]:
    """The block sizes of the rows, and of the weight's height and width."""
    itemsize = x.dtype.itemsize

    def bytes_needed(m: int, k: int, n: int) -> int:
        # Two buffers of each array, the f32 sums, and what the compiler holds between steps.
        weight_bytes = 20 if problem.format else 3 * itemsize + 2
        return (3 * itemsize + 2) * m * k + (2 * itemsize + 8) * m * n + weight_bytes * k * n

    sizes = blocks.choose(problem.name, vmem_budget(x), bytes_needed)
    height = sizes["k" if problem.sums_height else "n"]
    width = sizes["n" if problem.sums_height else "k"]
    unit = LANES * (problem.format.per_byte if problem.format else 1)
    return fit_block(len(x), sizes["m"], 16), fit_block(problem.height, height), fit_block(problem.width, width, unit)


def _multiply(problem: _Problem, x: Array, weight: Array, scales: Array | None, group_sizes: Array | None) -> Array:
    rows, height, width = _block_sizes(problem, x)
    weight_format = problem.format
    sums_height = problem.sums_height
    stored = width // weight_format.per_byte if weight_format else width
    depth = height if sums_height else width
    columns = width if sums_height else height
    out_features = problem.width if sums_height else problem.height
    steps = ceil_div(x.shape[1], depth)
    scalars, visits = list_visits(group_sizes, len(x), rows, visit_empty_groups=False)

    def weight_index(column: Any, visit: Any, step: Any, *scalars: Any) -> Any:
        group, _ = group_and_block(visit, *scalars)
        return (group, step, column) if sums_height else (group, column, step)

    def scale_index(*indices: Any) -> Any:
        group, height_block, width_block = weight_index(*indices)
        return group, width_block if weight_format and weight_format.block else 0, 0, height_block

    def kernel(refs: Refs) -> None:
        visit = pl.program_id(1)
        step = pl.program_id(2)

        @pl.when(step == 0)
        def _() -> None:
            refs.sums[...] = jnp.zeros_like(refs.sums)

        if weight_format:
            dense = weight_format.dequantize_transposed(refs.weight[...], refs.scales[...], x.dtype)
            refs.sums[...] += dot(refs.x[...], dense, (1, 1 if sums_height else 0))
        else:
            refs.sums[...] += dot(refs.x[...], refs.weight[...], (1, 0 if sums_height else 1))

        @pl.when(step == steps - 1)
        def _() -> None:
            sums = refs.sums[...]
            if group_sizes is not None:
                sums = jnp.where(rows_of_group(refs, visit, sums.shape), sums, refs.y[...].astype(jnp.float32))
            refs.y[...] = sums.astype(x.dtype)

    x_blocks = pl.BlockSpec((rows, depth), lambda _, visit, step, *rest: (group_and_block(visit, *rest)[1], step))
    y_blocks = pl.BlockSpec((rows, columns), lambda column, visit, _, *rest: (group_and_block(visit, *rest)[1], column))
    inputs = {"x": (padded(x, rows, depth), x_blocks)}
    inputs["weight"] = padded(weight, height, stored), pl.BlockSpec((None, height, stored), weight_index)
    if weight_format and scales is not None:
        scale_rows = padded(weight_format.scale_rows(scales, stored), height)
        inputs["scales"] = scale_rows, pl.BlockSpec((None, None, scale_rows.shape[2], height), scale_index)
    shape = rounded_up(len(x), rows), rounded_up(out_features, columns)
    parallel = [shape[1] // columns]
    in_order = [steps]
    if group_sizes is None:
        parallel.append(visits)
    else:  # Several groups may visit one block of rows.
        in_order.insert(0, visits)
    y = launch(
        kernel,
        problem.name,
        parallel=parallel,
        in_order=in_order,
        scalars=scalars,
        inputs=inputs,
        outputs={"y": (jax.ShapeDtypeStruct(shape, x.dtype), y_blocks)},
        scratch={"sums": (rows, columns)},
        operations=2 * x.size * out_features,
    )["y"][: len(x), :out_features]
    if group_sizes is None:
        return y
    # No group writes the rows after the last.
    return jnp.where(jnp.arange(len(x))[:, None] < scalars["bounds"][-1], y, 0)


def _weight_gradient(problem: _Problem, left: Array, right: Array, group_sizes: Array | None) -> Array:
    """For each group, the transpose of its rows of `left` times its rows of `right`."""
    rows, height, width = _block_sizes(problem, left)
    total_rows = len(left)
    rows = rounded_up(rows, LANES)
    scalars, visits = list_visits(group_sizes, total_rows, rows, visit_empty_groups=True)

    def kernel(refs: Refs) -> None:
        visit = pl.program_id(2)
        operands = [refs.left[...], refs.right[...]]
        is_first = visit == 0
        is_last = visit == pl.num_programs(2) - 1
        if group_sizes is not None:
            is_first |= refs.groups[jnp.maximum(visit - 1, 0)] != refs.groups[visit]
            is_last |= refs.groups[visit + 1] != refs.groups[visit]
            operands = [
                jnp.where(rows_of_group(refs, visit, x.shape), x.astype(jnp.float32), 0).astype(x.dtype)
                for x in operands
            ]

        @pl.when(is_first)
        def _() -> None:
            refs.sums[...] = jnp.zeros_like(refs.sums)

        refs.sums[...] += dot(operands[0], operands[1], (0, 0))

        @pl.when(is_last)
        def _() -> None:
            refs.dw[...] = refs.sums[...].astype(left.dtype)

    def operand(x: Array, size: int, axis: int) -> tuple[Array, pl.BlockSpec]:
        spec = pl.BlockSpec((rows, size), lambda *indices: (group_and_block(*indices[2:])[1], indices[axis]))
        return padded(x, rows, size), spec

    groups = 1 if group_sizes is None else len(group_sizes)
    shape = groups, rounded_up(problem.height, height), rounded_up(problem.width, width)
    dw_blocks = pl.BlockSpec((None, height, width), lambda i, j, *rest: (group_and_block(*rest)[0], i, j))
    return launch(
        kernel,
        f"{problem.name}_weight_gradient",
        parallel=(shape[1] // height, shape[2] // width),
        in_order=(visits,),
        scalars=scalars,
        inputs={"left": operand(left, height, 0), "right": operand(right, width, 1)},
        outputs={"dw": (jax.ShapeDtypeStruct(shape, left.dtype), dw_blocks)},
        scratch={"sums": (height, width)},
        operations=2 * left.size * right.shape[1],
    )["dw"][:, : problem.height, : problem.width]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(problem: _Problem, *arrays: Any) -> Array:
    return _multiply(problem, *arrays)


def _forward(problem: _Problem, x: Array, *weight: Any) -> Any:
    return _multiply(problem, x, *weight), (None if problem.format else x, *weight)


def _backward(problem: _Problem, residuals: Any, grad_output: Array) -> Any:
    """The compiler drops the kernel of a gradient that nothing uses."""
    x, weight, scales, group_sizes = residuals
    dx = _multiply(problem._replace(sums_height=not problem.sums_height), grad_output, weight, scales, group_sizes)
    left, right = (x, grad_output) if problem.sums_height else (grad_output, x)
    dw = None if problem.format else _weight_gradient(problem, left, right, group_sizes)
    return dx, dw, None, None


_differentiable.defvjp(_forward, _backward)
