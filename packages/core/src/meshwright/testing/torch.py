"""Differentiates a kernel case in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from meshwright.modules.torch import cast, find_device, from_numpy, to_numpy
from meshwright.testing.kernels import cotangent


def array(value: Any, dtype: str | None = None) -> torch.Tensor:
    return from_numpy(value, find_device("auto")) if dtype is None else cast(array(value.astype("float32")), dtype)


def results_and_gradients(call: Callable[..., tuple[torch.Tensor, ...]], inputs: list[torch.Tensor]) -> list[Any]:
    results = call(*(x.requires_grad_() for x in inputs))
    gradients = torch.autograd.grad(results, inputs, [array(cotangent(tuple(y.shape))).to(y.dtype) for y in results])
    return [to_numpy(x) for x in (*results, *gradients)]
