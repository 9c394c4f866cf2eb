"""Rotary embedding. A program turns the heads of one token, and the gradient is the opposite turn."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from meshwright.arrays import Array
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.rotary import table_gradients
from meshwright_kernels_gpu.kernels.grids import ceil_div, power_of_two
from meshwright_kernels_gpu.kernels.primitives import Value, load_rows, padded, wide
from meshwright_kernels_gpu.launching import Output, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import tiled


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
    return _ROTARY(_Options(interleaved), x, cos, sin)[0] if cos.shape[2] else x


def _turn(options: _Options, x: Array, cos: Array, sin: Array, backward: bool = False) -> list[Array]:
    form = _Form(int(x.shape[2]), int(x.shape[3]), int(cos.shape[2]), options.interleaved, backward)

    def run(tile: Tile, x: Array, *tables: Array) -> list[Array]:
        heads = min(power_of_two(form.heads, 1), max(1, tile.columns // power_of_two(form.width)))
        given = strided(x)
        grid = x.shape[0] * x.shape[1], ceil_div(form.heads, heads)
        angles = [strided(table) for table in tables]
        sizes = {"strides": (*given.strides[:3], *angles[0].strides[:2], *angles[1].strides[:2]), "length": x.shape[1]}
        outputs = [Output(x.shape, x.dtype)]
        return launch(turn, [given, *angles], outputs, grid, **sizes, F=form, HEADS=heads, **tile.options)

    return list(tiled("rotary", "all", form, run, x, cos, sin))


def _backward(options: _Options, wanted: tuple[bool, ...], dy: Array, x: Array, cos: Array, sin: Array) -> list[Array]:
    gradients = _turn(options, dy, cos, sin, backward=True)
    return [*gradients, *(table_gradients(x, dy, cos, sin, options.interleaved) if any(wanted[1:]) else ())]


def _keep(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return (arrays[0] if any(wanted[1:]) else None, *arrays[1:])


_ROTARY = CustomVJP("rotary", _Options, _turn, _backward, _keep)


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
        a, b = tl.split(tl.reshape(tl.load(source + columns, inside).to(tl.float32), (HEADS, padded(F.pairs), 2)))
        turned = tl.reshape(tl.join(a * c - b * s, b * c + a * s), (HEADS, 2 * padded(F.pairs)))
        tl.store(target + columns, turned, inside)
    else:
        inside = (heads < F.heads) & (pairs < F.pairs)
        a = tl.load(source + pairs, inside).to(tl.float32)
        b = tl.load(source + F.pairs + pairs, inside).to(tl.float32)
        tl.store(target + pairs, a * c - b * s, inside)
        tl.store(target + F.pairs + pairs, b * c + a * s, inside)
    if F.width > 2 * F.pairs:
        rest = 2 * F.pairs + tl.arange(0, padded(F.width - 2 * F.pairs))[None, :]
        kept = (heads < F.heads) & (rest < F.width)
        tl.store(target + rest, tl.load(source + rest, kept), kept)
