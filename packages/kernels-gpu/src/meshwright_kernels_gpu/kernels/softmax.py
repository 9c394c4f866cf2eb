"""Scaled, masked softmax of (batch, heads, queries, keys)."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from meshwright.arrays import Array
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_gpu.kernels.grids import ceil_div, next_power_of_two, row_tiling
from meshwright_kernels_gpu.kernels.primitives import LOG2E, Value, wide
from meshwright_kernels_gpu.launching import Output, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned


class _Options(NamedTuple):
    scale: float
    causal: bool


def softmax(x: Array, mask: Array | None, *, scale: float, causal: bool) -> Array:
    return _SOFTMAX(_Options(float(scale), causal), x, mask)[0]


def _launch_by_rows(kernel: Any, tile: Tile, inputs: list[Any], **keywords: Any) -> list[Array]:
    x = inputs[0]
    rows = math.prod(x.shape[:3])
    keys = x.shape[3]
    rows_per_program, launch_options = row_tiling(tile, keys)
    keywords |= {"rows": rows, "keys": keys, "ROWS": rows_per_program, "COLUMNS": next_power_of_two(keys)}
    grid = (ceil_div(rows, rows_per_program),)
    return launch(kernel, inputs, [Output(x.shape, x.dtype)], grid, **keywords, **launch_options)


def _forward(options: _Options, x: Array, mask: Array) -> list[Array]:
    def run(tile: Tile, x: Array, mask: Array) -> list[Array]:
        strided_mask = None if mask is None else strided(mask)
        return _launch_by_rows(
            softmax_forward,
            tile,
            [x, strided_mask],
            heads=x.shape[1],
            queries=x.shape[2],
            strides=(0, 0, 0, 0) if strided_mask is None else strided_mask.strides,
            scale=options.scale,
            CAUSAL=options.causal,
            MASK=mask is not None,
        )

    return list(run_tuned("softmax", "all", options.causal, run, x, mask))


def _backward(options: _Options, wanted: tuple[bool, ...], grad_output: Array, y: Array) -> list[Array]:
    def run(tile: Tile, *inputs: Array) -> list[Array]:
        return _launch_by_rows(softmax_backward, tile, list(inputs), scale=options.scale)

    return list(run_tuned("softmax", "all", "backward", run, y, grad_output))


def _save_for_backward(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return tuple(results)


_SOFTMAX = CustomVJP("softmax", _Options, _forward, _backward, _save_for_backward)


@triton.jit
def _places(rows: Value, keys: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """This program's rows and keys, and the mask of those that exist."""
    row = wide(tl.program_id(0)) * ROWS + tl.arange(0, ROWS)[:, None]
    key = tl.arange(0, COLUMNS)[None, :]
    return row, key, (row < rows) & (key < keys)


@triton.jit
def softmax_forward(
    x: Value,
    mask: Value,
    y: Value,
    rows: Value,
    heads: Value,
    queries: Value,
    keys: Value,
    strides: Value,
    scale: Value,
    CAUSAL: tl.constexpr,
    MASK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, key, inside = _places(rows, keys, ROWS, COLUMNS)
    scores = tl.load(x + row * keys + key, inside).to(tl.float32) * scale
    visible = inside
    if CAUSAL:
        visible = visible & (key <= row % queries + keys - queries)
    if MASK:
        mask += row // queries // heads * strides[0] + row // queries % heads * strides[1] + row % queries * strides[2]
        visible = visible & (tl.load(mask + key * strides[3], inside, 0) != 0)
    scores = tl.where(visible, scores, float("-inf"))
    row_max = tl.max(scores, 1)[:, None]
    weights = tl.exp2((scores - tl.where(row_max == float("-inf"), 0.0, row_max)) * LOG2E)
    total = tl.sum(weights, 1)[:, None]
    tl.store(y + row * keys + key, weights * (1 / tl.where(total == 0, 1.0, total)), inside)


@triton.jit
def softmax_backward(
    y: Value,
    grad_output: Value,
    dx: Value,
    rows: Value,
    keys: Value,
    scale: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, key, inside = _places(rows, keys, ROWS, COLUMNS)
    probs = tl.load(y + row * keys + key, inside, 0.0).to(tl.float32)
    grads = tl.load(grad_output + row * keys + key, inside, 0.0).to(tl.float32)
    tl.store(dx + row * keys + key, probs * (grads - tl.sum(probs * grads, 1)[:, None]) * scale, inside)
