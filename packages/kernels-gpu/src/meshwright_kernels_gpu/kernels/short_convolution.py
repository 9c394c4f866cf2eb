"""The short convolution, with channels last. A tap reads the same rows as its neighbours, so memory is read once.

The gradient of the input is the same convolution, looking forward.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_gpu.kernels.gated_activation import activate
from meshwright_kernels_gpu.kernels.grids import ceil_div
from meshwright_kernels_gpu.kernels.primitives import Value, wide
from meshwright_kernels_gpu.launching import Output, launch
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned


class _Options(NamedTuple):
    has_silu: bool


@dataclass(frozen=True)
class _Form:
    """What is compiled into the kernels. `direction` is -1 to look back, and 1 to look forward."""

    channels: int
    size: int
    has_bias: bool
    has_segments: bool
    has_silu: bool
    direction: int = -1


def short_convolution(*arrays: Any, activation: str | None) -> Array:
    return _CONVOLUTION(_Options(activation == "silu"), *arrays)[0]


def _form(options: _Options, weight: Array, bias: Array | None, segment_ids: Array | None) -> _Form:
    return _Form(
        int(weight.shape[0]), int(weight.shape[1]), bias is not None, segment_ids is not None, options.has_silu
    )


def _launch(kernel: Any, tile: Tile, form: _Form, arrays: Any, outputs: Any, **constants: Any) -> list[Array]:
    batch, length, _ = arrays[0].shape
    grid = ceil_div(batch * length, tile.rows), ceil_div(form.channels, tile.columns)
    constants |= {"F": form, "ROWS": tile.rows, "COLUMNS": tile.columns} | tile.options
    return launch(kernel, arrays, outputs, grid, tokens=batch * length, length=length, **constants)


def _convolve(form: _Form, x: Array, *others: Array | None) -> list[Array]:
    def run(tile: Tile, *arrays: Array) -> list[Array]:
        return _launch(convolution_forward, tile, form, arrays, [Output(x.shape, x.dtype)])

    return list(run_tuned("short_convolution", "all", form, run, x, *others))


def _forward(options: _Options, x: Array, *others: Array) -> list[Array]:
    return _convolve(_form(options, *others), x, *others)


def _backward(options: _Options, wanted: tuple[bool, ...], grad_output: Array, *inputs: Array) -> list[Array]:
    x, weight, bias, segment_ids = inputs
    xp = namespace(x)
    form = _form(options, weight, bias, segment_ids)
    trains = any(wanted[1:])

    def run(tile: Tile, *arrays: Array) -> list[Array]:
        # Each tile of tokens has its own share of the gradients of the weight and the bias.
        sums = Output((ceil_div(x.shape[0] * x.shape[1], tile.rows), form.size + 1, form.channels), "float32")
        outputs = [Output(x.shape, x.dtype) if form.has_silu else None, sums if trains else None]
        return _launch(convolution_backward, tile, form, arrays, outputs, TRAINS=trains)

    d_weight = d_bias = None
    if form.has_silu or trains:
        before_silu, sums = run_tuned("short_convolution", "all", (form, trains), run, *inputs, grad_output)
        if form.has_silu:
            grad_output = before_silu
        if wanted[1]:
            d_weight = xp.astype(xp.sum(sums[:, :-1], axis=0).T, weight.dtype)
        if wanted[2]:
            d_bias = xp.astype(xp.sum(sums[:, -1], axis=0), bias.dtype)
    looking_forward = replace(form, has_bias=False, has_silu=False, direction=1)
    (dx,) = _convolve(looking_forward, grad_output, weight, None, segment_ids)
    return [dx, d_weight, d_bias]


_CONVOLUTION = CustomVJP("short_convolution", _Options, _forward, _backward)


@triton.jit
def _place(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """The program's tokens, counted over all sequences, and its channels."""
    return wide(tl.program_id(0)) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _tap_input(
    x: Value, segment_ids: Value, rows: Value, columns: Value, joined: Value, length: Value,
    STEPS: tl.constexpr, F: tl.constexpr,
) -> Value:  # fmt: skip
    """What the tap that is `STEPS` away reads, and which tokens it reaches. `joined` says that of the tap before."""
    others = rows + F.direction * STEPS
    if STEPS > 0:
        positions = rows % length + F.direction * STEPS
        joined = joined & (positions >= 0) & (positions < length)
        if F.has_segments:
            joined = joined & (tl.load(segment_ids + rows, joined, 0) == tl.load(segment_ids + others, joined, 0))
    inside = joined[:, None] & (columns[None, :] < F.channels)
    return tl.load(x + others[:, None] * F.channels + columns[None, :], inside, 0.0).to(tl.float32), joined


@triton.jit
def _sum_taps(
    x: Value, weight: Value, bias: Value, segment_ids: Value, rows: Value, columns: Value, tokens: Value, length: Value,
    F: tl.constexpr,
) -> Value:  # fmt: skip
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    if F.has_bias:
        total += tl.load(bias + columns, columns < F.channels, 0.0).to(tl.float32)[None, :]
    joined = rows < tokens
    for steps in tl.static_range(tl.constexpr(F.size)):
        values, joined = _tap_input(x, segment_ids, rows, columns, joined, length, steps, F)
        tap = tl.load(weight + columns * F.size + (F.size - 1 - steps), columns < F.channels, 0.0)
        total += values * tap.to(tl.float32)[None, :]
    return total


@triton.jit
def convolution_forward(
    x: Value, weight: Value, bias: Value, segment_ids: Value, y: Value, tokens: Value, length: Value,
    F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = _place(ROWS, COLUMNS)
    total = _sum_taps(x, weight, bias, segment_ids, rows, columns, tokens, length, F)
    if F.has_silu:
        total = activate(total, "silu")[0]
    inside = (rows[:, None] < tokens) & (columns[None, :] < F.channels)
    tl.store(y + rows[:, None] * F.channels + columns[None, :], total, inside)


@triton.jit
def convolution_backward(
    x: Value, weight: Value, bias: Value, segment_ids: Value, grad_output: Value, before_silu: Value, sums: Value,
    tokens: Value, length: Value, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRAINS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient before the activation, and this tile's share of those of the weight and then the bias."""
    rows, columns = _place(ROWS, COLUMNS)
    offsets = rows[:, None] * F.channels + columns[None, :]
    inside = (rows[:, None] < tokens) & (columns[None, :] < F.channels)
    gradient = tl.load(grad_output + offsets, inside, 0.0).to(tl.float32)
    if F.has_silu:
        gradient *= activate(_sum_taps(x, weight, bias, segment_ids, rows, columns, tokens, length, F), "silu")[1]
        tl.store(before_silu + offsets, gradient, inside)
    if TRAINS:
        own_sums = sums + wide(tl.program_id(0)) * ((F.size + 1) * F.channels) + columns
        tl.store(own_sums + F.size * F.channels, tl.sum(gradient, 0), columns < F.channels)
        joined = rows < tokens
        for steps in tl.static_range(tl.constexpr(F.size)):
            values, joined = _tap_input(x, segment_ids, rows, columns, joined, length, steps, F)
            tl.store(own_sums + (F.size - 1 - steps) * F.channels, tl.sum(gradient * values, 0), columns < F.channels)
