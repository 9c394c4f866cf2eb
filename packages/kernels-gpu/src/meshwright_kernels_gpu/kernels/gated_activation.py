"""Gated activations such as SwiGLU: activation(gate) * up. One pass gives both gradients."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from meshwright.arrays import Array
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_gpu.kernels.grids import ceil_div
from meshwright_kernels_gpu.kernels.primitives import LOG2E, Value, wide
from meshwright_kernels_gpu.launching import Output, launch
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned


class _Options(NamedTuple):
    activation: str


def gated_activation(gate: Array, up: Array, *, activation: str) -> Array:
    return _GATED(_Options(activation), gate, up)[0]


def _elementwise(kernel: Any, options: _Options, *arrays: Array) -> list[Array]:
    size = math.prod(arrays[0].shape)
    outputs = [Output(arrays[0].shape, arrays[0].dtype)] * (len(arrays) - 1)

    def run(tile: Tile, *inputs: Array) -> list[Array]:
        constants = {"KIND": options.activation, "BLOCK": tile.columns} | tile.options
        return launch(kernel, inputs, outputs, (ceil_div(size, tile.columns),), size=size, **constants)

    return list(run_tuned("gated_activation", "all", options, run, *arrays))


def _forward(options: _Options, *arrays: Array) -> list[Array]:
    return _elementwise(gated_forward, options, *arrays)


def _backward(options: _Options, wanted: tuple[bool, ...], *arrays: Array) -> list[Array]:
    return _elementwise(gated_backward, options, *arrays)


_GATED = CustomVJP("gated_activation", _Options, _forward, _backward)


@triton.jit
def activate(x: Value, KIND: tl.constexpr) -> Value:
    """The activation and its derivative. Each activation is x times a factor between 0 and 1."""
    if KIND == "relu":
        factor = tl.where(x <= 0, 0.0, 1.0)
        derivative = factor
    elif KIND == "gelu":
        factor = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        derivative = factor + x * 0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2E))
    else:
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        inner = x if KIND == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x)
        factor = 1 / (1 + tl.exp2(inner * -LOG2E))
        sigmoid_term = x * factor * (1 - factor)
        derivative = factor + (
            sigmoid_term if KIND == "silu" else sigmoid_term * 1.5957691216057308 * (1 + 0.134145 * x * x)
        )
    return x * factor, derivative


@triton.jit
def gated_forward(gate: Value, up: Value, y: Value, size: Value, KIND: tl.constexpr, BLOCK: tl.constexpr) -> None:
    offsets = wide(tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gate + offsets, offsets < size).to(tl.float32)
    activated = activate(gates, KIND)[0]
    tl.store(y + offsets, activated * tl.load(up + offsets, offsets < size).to(tl.float32), offsets < size)


@triton.jit
def gated_backward(
    grad_output: Value,
    gate: Value,
    up: Value,
    d_gate: Value,
    d_up: Value,
    size: Value,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets = wide(tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gate + offsets, offsets < size).to(tl.float32)
    activated, derivative = activate(gates, KIND)
    grads = tl.load(grad_output + offsets, offsets < size).to(tl.float32)
    tl.store(
        d_gate + offsets, grads * derivative * tl.load(up + offsets, offsets < size).to(tl.float32), offsets < size
    )
    tl.store(d_up + offsets, grads * activated, offsets < size)
