"""The dense matmul in PyTorch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_cpu.kernels.dense_matmul import MAX_ROWS
from meshwright_kernels_cpu.launching import Output, launch


class _Options(NamedTuple):
    pass


def matmul(x: Tensor, weight: Tensor, *, transposed: bool) -> Tensor:
    """Many rows, another dtype, a transposed weight and a call that needs a gradient take torch's own matmul."""
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    is_f32 = x.dtype == weight.dtype == torch.float32
    has_few_rows = 0 < math.prod(x.shape[:-1]) <= MAX_ROWS and 0 not in weight.shape
    if needs_gradient or transposed or not (is_f32 and has_few_rows):
        return x @ (weight if transposed else weight.T).to(x.dtype)
    y: Tensor = _MATMUL(_Options(), x, weight)[0]
    return y


def _forward(options: _Options, x: Tensor, weight: Tensor) -> list[Tensor]:
    return launch("multiply_dense", (x, weight, None), [Output((*x.shape[:-1], len(weight)), x.dtype)], as_rows=True)


_MATMUL = CustomVJP("cpu_dense_matmul", _Options, _forward)
