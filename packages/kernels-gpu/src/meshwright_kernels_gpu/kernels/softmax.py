"""Scaled, masked softmax of (batch, heads, queries, keys)."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from meshwright.arrays import Array
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_gpu.kernels.grids import ceil_div, power_of_two, whole_rows
from meshwright_kernels_gpu.kernels.primitives import LOG2E, Value, wide
from meshwright_kernels_gpu.launching import Output, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import tiled


class _Options(NamedTuple):
    scale: float
    causal: bool


def softmax(x: Array, mask: Array | None, *, scale: float, causal: bool) -> Array:
    return _SOFTMAX(_Options(float(scale), causal), x, mask)[0]


def _by_rows(kernel: Any, tile: Tile, inputs: list[Any], **keywords: Any) -> list[Array]:
    x = inputs[0]
    rows = math.prod(x.shape[:3])
    each, threads = whole_rows(tile, x.shape[3])
    keywords |= {"rows": rows, "keys": x.shape[3], "ROWS": each, "COLUMNS": power_of_two(x.shape[3])} | threads
    return launch(kernel, inputs, [Output(x.shape, x.dtype)], (ceil_div(rows, each),), **keywords)


def _forward(options: _Options, x: Array, mask: Array) -> list[Array]:
    def run(tile: Tile, x: Array, mask: Array) -> list[Array]:
        given = None if mask is None else strided(mask)
        sizes = {"heads": x.shape[1], "queries": x.shape[2], "strides": given.strides if given else (0,) * 4}
        rule = {"scale": options.scale, "CAUSAL": options.causal, "MASK": mask is not None}
        return _by_rows(softmax_forward, tile, [x, given], **sizes, **rule)

    return list(tiled("softmax", "all", options.causal, run, x, mask))


def _backward(options: _Options, wanted: tuple[bool, ...], dy: Array, y: Array) -> list[Array]:
    def run(tile: Tile, *inputs: Array) -> list[Array]:
        return _by_rows(softmax_backward, tile, list(inputs), scale=options.scale)

    return list(tiled("softmax", "all", "backward", run, y, dy))


_SOFTMAX = CustomVJP("softmax", _Options, _forward, _backward, lambda wanted, results, arrays: tuple(results))


@triton.jit
def _places(rows: Value, keys: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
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
    seen = inside
    if CAUSAL:
        seen = seen & (key <= row % queries + keys - queries)
    if MASK:
        mask += row // queries // heads * strides[0] + row // queries % heads * strides[1] + row % queries * strides[2]
        seen = seen & (tl.load(mask + key * strides[3], inside, 0) != 0)
    scores = tl.where(seen, scores, float("-inf"))
    peak = tl.max(scores, 1)[:, None]
    weights = tl.exp2((scores - tl.where(peak == float("-inf"), 0.0, peak)) * LOG2E)
    total = tl.sum(weights, 1)[:, None]
    tl.store(y + row * keys + key, weights * (1 / tl.where(total == 0, 1.0, total)), inside)


@triton.jit
def softmax_backward(
    y: Value, dy: Value, dx: Value, rows: Value, keys: Value, scale: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, key, inside = _places(rows, keys, ROWS, COLUMNS)
    weights = tl.load(y + row * keys + key, inside, 0.0).to(tl.float32)
    slopes = tl.load(dy + row * keys + key, inside, 0.0).to(tl.float32)
    tl.store(dx + row * keys + key, weights * (slopes - tl.sum(weights * slopes, 1)[:, None]) * scale, inside)
