"""Gated activations such as SwiGLU: activation(gate) * up. One pass gives both gradients."""

from typing import NamedTuple

from meshwright.arrays import Array
from meshwright.kernels.activations import ACTIVATIONS
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_cpu.launching import Output, launch


class _Options(NamedTuple):
    activation: int


def gated_activation(gate: Array, up: Array, *, activation: str) -> Array:
    return _GATED(_Options(ACTIVATIONS.index(activation)), gate, up)[0]


def _forward(options: _Options, gate: Array, up: Array) -> list[Array]:
    return launch("gate", (gate, up, None), (Output(up.shape, up.dtype), None), *options, as_rows=True)[:1]


def _backward(options: _Options, wanted: tuple[bool, ...], grad_output: Array, gate: Array, up: Array) -> list[Array]:
    return launch("gate", (gate, up, grad_output), [Output(up.shape, up.dtype)] * 2, *options, as_rows=True)


_GATED = CustomVJP("cpu_gated_activation", _Options, _forward, _backward)
