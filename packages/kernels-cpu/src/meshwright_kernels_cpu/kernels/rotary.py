"""Rotary embedding. The gradient is the opposite rotation."""

from typing import Any, NamedTuple

from meshwright.arrays import Array
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.rotary import table_gradients
from meshwright_kernels_cpu.kernels.inputs import in_supported_float
from meshwright_kernels_cpu.launching import Output, launch


class _Options(NamedTuple):
    interleaved: bool


def rotary(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    if not cos.shape[2]:
        return x
    return _ROTARY(_Options(interleaved), x, in_supported_float(cos), in_supported_float(sin))[0]


def _rotate(options: _Options, x: Array, cos: Array, sin: Array, sign: int = 1) -> list[Array]:
    return launch("rotary", (x, cos, sin), [Output(x.shape, x.dtype)], *options, sign)


def _backward(
    options: _Options, wanted: tuple[bool, ...], grad_output: Array, x: Array, cos: Array, sin: Array
) -> list[Array]:
    (dx,) = _rotate(options, grad_output, cos, sin, sign=-1)
    if not any(wanted[1:]):
        return [dx]
    d_cos, d_sin = table_gradients(x, grad_output, cos, sin, options.interleaved)
    return [dx, d_cos, d_sin]


def _save_for_backward(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    """Only tables that train need the input."""
    x, cos, sin = arrays
    return (x if any(wanted[1:]) else None, cos, sin)


_ROTARY = CustomVJP("cpu_rotary", _Options, _rotate, _backward, _save_for_backward)
