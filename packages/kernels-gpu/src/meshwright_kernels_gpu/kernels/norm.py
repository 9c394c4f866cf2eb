"""RMSNorm and LayerNorm. The backward pass finds the statistics again, so only the input is kept."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_gpu.kernels.grids import ceil_div, row_tiling
from meshwright_kernels_gpu.kernels.primitives import Value, load_rows, padded, store_rows
from meshwright_kernels_gpu.launching import Output, chip_of, launch
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned


class _Options(NamedTuple):
    centered: bool
    eps: float
    zero_centered: bool


@dataclass(frozen=True)
class _Form:
    width: int
    centered: bool
    zero_centered: bool
    weight: bool
    bias: bool


def norm(x: Array, weight: Array | None, bias: Array | None, *, kind: str, eps: float, zero_centered: bool) -> Array:
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    options = _Options(kind == "layernorm", float(eps), zero_centered)
    return _NORM(options, rows, weight, bias)[0].reshape(x.shape)


def _form(options: _Options, x: Array, weight: Array, bias: Array) -> _Form:
    return _Form(int(x.shape[1]), options.centered, options.zero_centered, weight is not None, bias is not None)


def _forward(options: _Options, x: Array, weight: Array, bias: Array) -> list[Array]:
    form = _form(options, x, weight, bias)
    rows = x.shape[0]

    def run(tile: Tile, *inputs: Array) -> list[Array]:
        rows_per_program, launch_options = row_tiling(tile, form.width)
        grid = (ceil_div(rows, rows_per_program),)
        constants = {"F": form, "ROWS": rows_per_program} | launch_options
        return launch(norm_forward, inputs, [Output(x.shape, x.dtype)], grid, rows=rows, eps=options.eps, **constants)

    return list(run_tuned("norm", "all", form, run, x, weight, bias))


def _backward(
    options: _Options, wanted: tuple[bool, ...], grad_output: Array, x: Array, weight: Array, bias: Array
) -> list[Array]:
    xp = namespace(x)
    form = _form(options, x, weight, bias)
    rows = x.shape[0]

    def run(tile: Tile, *inputs: Array) -> list[Array]:
        rows_per_program, launch_options = row_tiling(tile, form.width)
        programs = ceil_div(rows, rows_per_program)
        if any(wanted[1:]):  # Each program sums the gradients of the weight and the bias over its rows.
            programs = min(programs, 4 * chip_of(x).processors)
        sums = [Output((programs, form.width), "float32") if is_wanted else None for is_wanted in wanted[1:]]
        constants = {"F": form, "ROWS": rows_per_program, "D_WEIGHT": wanted[1], "D_BIAS": wanted[2]} | launch_options
        outputs = [Output(x.shape, x.dtype), *sums]
        return launch(norm_backward, inputs, outputs, (programs,), rows=rows, eps=options.eps, **constants)

    dx, weight_sums, bias_sums = run_tuned("norm_backward", "all", (form, wanted), run, x, weight, grad_output)
    d_weight = xp.astype(xp.sum(weight_sums, axis=0), weight.dtype) if wanted[1] else None
    d_bias = xp.astype(xp.sum(bias_sums, axis=0), bias.dtype) if wanted[2] else None
    return [dx, d_weight, d_bias]


_NORM = CustomVJP("norm", _Options, _forward, _backward)


@triton.jit
def _normalized(x: Value, first: Value, rows: Value, eps: Value, F: tl.constexpr, ROWS: tl.constexpr) -> Value:
    """The normalized rows, and their reciprocal standard deviations, which are 0 beyond the last row."""
    values = load_rows(x, F.width, first, rows, ROWS, F.width, True).to(tl.float32)
    if F.centered:
        inside = tl.arange(0, padded(F.width))[None, :] < F.width
        values = tl.where(inside, values - _mean(values, F), 0.0)
    rstd = tl.rsqrt(_mean(values * values, F) + eps)
    rstd = tl.where(tl.arange(0, ROWS)[:, None] < rows - first, rstd, 0.0)
    return values * rstd, rstd


@triton.jit
def _mean(values: Value, F: tl.constexpr) -> Value:
    return tl.sum(values, 1)[:, None] * (1 / F.width)


@triton.jit
def _vector(base: Value, F: tl.constexpr) -> Value:
    return load_rows(base, 0, 0, 1, 1, F.width, False).to(tl.float32)


@triton.jit
def _times_weight(values: Value, weight: Value, F: tl.constexpr) -> Value:
    if F.weight:
        values *= _vector(weight, F) + 1 if F.zero_centered else _vector(weight, F)
    return values


@triton.jit
def norm_forward(
    x: Value, weight: Value, bias: Value, y: Value, rows: Value, eps: Value, F: tl.constexpr, ROWS: tl.constexpr
) -> None:
    first = tl.program_id(0) * ROWS
    values = _normalized(x, first, rows, eps, F, ROWS)[0]
    values = _times_weight(values, weight, F)
    if F.bias:
        values += _vector(bias, F)
    store_rows(y, F.width, first, rows, values, F.width)


@triton.jit
def norm_backward(
    x: Value,
    weight: Value,
    grad_output: Value,
    dx: Value,
    d_weight: Value,
    d_bias: Value,
    rows: Value,
    eps: Value,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    D_WEIGHT: tl.constexpr,
    D_BIAS: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    weight_sums = tl.zeros((ROWS, padded(F.width)), tl.float32)
    bias_sums = tl.zeros((ROWS, padded(F.width)), tl.float32)
    for first in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        grads = load_rows(grad_output, F.width, first, rows, ROWS, F.width, True).to(tl.float32)
        normalized, rstd = _normalized(x, first, rows, eps, F, ROWS)
        weight_sums += grads * normalized
        bias_sums += grads
        grads = _times_weight(grads, weight, F)
        result = grads - normalized * _mean(grads * normalized, F)
        if F.centered:
            result -= _mean(grads, F)
        store_rows(dx, F.width, first, rows, result * rstd, F.width)
    if D_WEIGHT:
        store_rows(d_weight, F.width, program, program + 1, tl.sum(weight_sums, 0)[None, :], F.width)
    if D_BIAS:
        store_rows(d_bias, F.width, program, program + 1, tl.sum(bias_sums, 0)[None, :], F.width)
