"""Rotary embedding. The gradient is the opposite turn."""

from typing import Any, NamedTuple

from meshwright.arrays import Array
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.rotary import table_gradients
from meshwright_kernels_cpu.kernels.inputs import readable
from meshwright_kernels_cpu.launching import Output, launch


class _Options(NamedTuple):
    interleaved: bool


def rotary(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    return _ROTARY(_Options(interleaved), x, readable(cos), readable(sin))[0] if cos.shape[2] else x


def _turn(options: _Options, x: Array, cos: Array, sin: Array, sign: int = 1) -> list[Array]:
    return launch("rotary", (x, cos, sin), [Output(x.shape, x.dtype)], *options, sign)


def _backward(options: _Options, wanted: tuple[bool, ...], dy: Array, x: Array, cos: Array, sin: Array) -> list[Array]:
    return [*_turn(options, dy, cos, sin, -1), *(table_gradients(x, dy, cos, sin, *options) if any(wanted[1:]) else ())]


def _keep(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return (arrays[0] if any(wanted[1:]) else None, *arrays[1:])


_ROTARY = CustomVJP("cpu_rotary", _Options, _turn, _backward, _keep)
