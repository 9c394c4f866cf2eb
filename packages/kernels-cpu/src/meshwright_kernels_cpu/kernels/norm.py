"""RMSNorm and LayerNorm. The backward pass keeps only the inputs."""

from typing import NamedTuple

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_cpu.kernels.inputs import as_rows, readable
from meshwright_kernels_cpu.launching import Output, launch


class _Options(NamedTuple):
    centered: bool
    eps: float
    zero_centered: bool


def norm(x: Array, weight: Array | None, bias: Array | None, *, kind: str, eps: float, zero_centered: bool) -> Array:
    options = _Options(kind == "layernorm", float(eps), zero_centered)
    return _NORM(options, x, readable(weight), readable(bias))[0]


def _forward(options: _Options, x: Array, *vectors: Array) -> list[Array]:
    return launch("norm", (x, *vectors), [Output(x.shape, x.dtype)], *options, as_rows=True)


def _backward(options: _Options, wanted: tuple[bool, ...], dy: Array, x: Array, *vectors: Array) -> list[Array]:
    xp = namespace(x)
    rows = as_rows(x)
    tasks = max(1, min(rows.shape[0] * rows.shape[1] >> 15, 64))
    outputs = Output(rows.shape, x.dtype), Output((tasks, 2, rows.shape[1]), xp.float32) if any(wanted[1:]) else None
    dx, sums = launch("norm_backward", (rows, vectors[0], as_rows(dy)), outputs, *options, tasks)
    found = [xp.astype(xp.sum(sums[:, i], axis=0), it.dtype) if wanted[1 + i] else None for i, it in enumerate(vectors)]
    return [dx.reshape(x.shape), *found]


_NORM = CustomVJP("cpu_norm", _Options, _forward, _backward)
