"""Rotary embedding. A program rotates the heads of one token, and the gradient is the opposite rotation."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from meshwright.arrays import Array
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.rotary import table_gradients
from meshwright_kernels_gpu.kernels.grids import ceil_div, next_power_of_two
from meshwright_kernels_gpu.kernels.primitives import Value, load_rows, padded, wide
from meshwright_kernels_gpu.launching import Output, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned


class _Options(NamedTuple):
    interleaved: bool


@dataclass(frozen=True)
class _Form:
    heads: int
    width: int
    pairs: int
    interleaved: bool
    backward: bool


def rotary(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    if not cos.shape[2]:
        return x
    return _ROTARY(_Options(interleaved), x, cos, sin)[0]


def _rotate(options: _Options, x: Array, cos: Array, sin: Array, backward: bool = False) -> list[Array]:
    form = _Form(int(x.shape[2]), int(x.shape[3]), int(cos.shape[2]), options.interleaved, backward)

    def run(tile: Tile, x: Array, cos: Array, sin: Array) -> list[Array]:
        heads_per_tile = max(1, tile.columns // next_power_of_two(form.width))
        heads_per_program = min(next_power_of_two(form.heads, 1), heads_per_tile)
        strided_x, strided_cos, strided_sin = map(strided, (x, cos, sin))
        return launch(
            turn,
            [strided_x, strided_cos, strided_sin],
            [Output(x.shape, x.dtype)],
            (x.shape[0] * x.shape[1], ceil_div(form.heads, heads_per_program)),
            strides=(*strided_x.strides[:3], *strided_cos.strides[:2], *strided_sin.strides[:2]),
            length=x.shape[1],
            F=form,
            HEADS=heads_per_program,
            **tile.options,
        )

    return list(run_tuned("rotary", "all", form, run, x, cos, sin))


def _backward(
    options: _Options, wanted: tuple[bool, ...], grad_output: Array, x: Array, cos: Array, sin: Array
) -> list[Array]:
    gradients = _rotate(options, grad_output, cos, sin, backward=True)
    if any(wanted[1:]):
        gradients += table_gradients(x, grad_output, cos, sin, options.interleaved)
    return gradients


def _save_for_backward(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    """Only tables that train need the input."""
    x, cos, sin = arrays
    return (x if any(wanted[1:]) else None, cos, sin)


_ROTARY = CustomVJP("rotary", _Options, _rotate, _backward, _save_for_backward)


@triton.jit
def turn(
    x: Value,
    cos: Value,
    sin: Value,
    y: Value,
    strides: Value,
    length: Value,
    F: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Rotate the first `F.pairs` pairs of some heads of one token, and copy the rest."""
    token = tl.program_id(0)
    first = tl.program_id(1) * HEADS
    batch = wide(token // length)
    position = wide(token % length)
    x += batch * strides[0] + position * strides[1]
    y += wide(token) * (F.heads * F.width)
    heads = first + tl.arange(0, HEADS)[:, None]
    pairs = tl.arange(0, padded(F.pairs))[None, :]
    source = x + wide(heads) * strides[2]
    target = y + heads * F.width
    c = load_rows(cos + batch * strides[3] + position * strides[4], 0, 0, 1, 1, F.pairs, False).to(tl.float32)
    s = load_rows(sin + batch * strides[5] + position * strides[6], 0, 0, 1, 1, F.pairs, False).to(tl.float32)
    if F.backward:
        s = -s
    if F.interleaved:
        columns = tl.arange(0, 2 * padded(F.pairs))[None, :]
        inside = (heads < F.heads) & (columns < 2 * F.pairs)
        values = tl.load(source + columns, inside).to(tl.float32)
        a, b = tl.split(tl.reshape(values, (HEADS, padded(F.pairs), 2)))
        rotated = tl.reshape(tl.join(a * c - b * s, b * c + a * s), (HEADS, 2 * padded(F.pairs)))
        tl.store(target + columns, rotated, inside)
    else:
        inside = (heads < F.heads) & (pairs < F.pairs)
        a = tl.load(source + pairs, inside).to(tl.float32)
        b = tl.load(source + F.pairs + pairs, inside).to(tl.float32)
        tl.store(target + pairs, a * c - b * s, inside)
        tl.store(target + F.pairs + pairs, b * c + a * s, inside)
    if F.width > 2 * F.pairs:
        unrotated = 2 * F.pairs + tl.arange(0, padded(F.width - 2 * F.pairs))[None, :]
        is_copied = (heads < F.heads) & (unrotated < F.width)
        tl.store(target + unrotated, tl.load(source + unrotated, is_copied), is_copied)
