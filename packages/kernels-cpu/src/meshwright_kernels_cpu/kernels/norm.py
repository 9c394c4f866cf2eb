"""RMSNorm and LayerNorm. The backward pass keeps only the inputs."""

from typing import NamedTuple

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_cpu.kernels.inputs import as_rows, in_supported_float
from meshwright_kernels_cpu.launching import Output, launch


class _Options(NamedTuple):
    centered: bool
    eps: float
    zero_centered: bool


def norm(x: Array, weight: Array | None, bias: Array | None, *, kind: str, eps: float, zero_centered: bool) -> Array:
    options = _Options(kind == "layernorm", float(eps), zero_centered)
    return _NORM(options, x, in_supported_float(weight), in_supported_float(bias))[0]


def _forward(options: _Options, x: Array, weight: Array, bias: Array) -> list[Array]:
    return launch("norm", (x, weight, bias), [Output(x.shape, x.dtype)], *options, as_rows=True)


def _backward(
    options: _Options, wanted: tuple[bool, ...], grad_output: Array, x: Array, weight: Array, bias: Array
) -> list[Array]:
    xp = namespace(x)
    rows = as_rows(x)
    # Each task sums the gradients of the weight and the bias over its own rows.
    tasks = max(1, min(rows.shape[0] * rows.shape[1] >> 15, 64))
    sums_output = Output((tasks, 2, rows.shape[1]), xp.float32) if any(wanted[1:]) else None
    outputs = Output(rows.shape, x.dtype), sums_output
    dx, sums = launch("norm_backward", (rows, weight, as_rows(grad_output)), outputs, *options, tasks)
    d_weight = xp.astype(xp.sum(sums[:, 0], axis=0), weight.dtype) if wanted[1] else None
    d_bias = xp.astype(xp.sum(sums[:, 1], axis=0), bias.dtype) if wanted[2] else None
    return [dx.reshape(x.shape), d_weight, d_bias]


_NORM = CustomVJP("cpu_norm", _Options, _forward, _backward)
