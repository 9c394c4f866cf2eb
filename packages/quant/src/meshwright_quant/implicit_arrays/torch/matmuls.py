"""Restates PyTorch's matmuls as x @ w.T. Each function gives NotImplemented where it cannot."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

#: Sums the last axis of x with the given axis of a matrix, or gives NotImplemented.
Contract = Callable[[Any, Any, int], Any]


def _linear(contract: Contract, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    y = contract(input, weight, 1)
    return y if y is NotImplemented or bias is None else y + bias.to(y.dtype)


def _matmul(contract: Contract, input: Tensor, other: Tensor) -> Any:
    y = contract(input, other, 0)
    if y is not NotImplemented or not isinstance(other, Tensor):
        return y
    if other.ndim < 2:
        return contract(other, input, 1)
    y = contract(other.mT, input, 1)
    return y if y is NotImplemented else y.mT.contiguous()


def _mm(contract: Contract, input: Tensor, mat2: Tensor) -> Any:
    return _matmul(contract, input, mat2) if input.ndim == mat2.ndim == 2 else NotImplemented


def _mv(contract: Contract, input: Tensor, vec: Tensor) -> Any:
    return contract(vec, input, 1) if vec.ndim == 1 else NotImplemented


def _addmm(contract: Contract, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    y = _mm(contract, mat1, mat2)
    if y is NotImplemented:
        return y
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else torch.add(y, input.to(y.dtype).expand_as(y), alpha=beta)


def _einsum(contract: Contract, equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        return NotImplemented
    inputs, output = equation.replace(" ", "").split("->")
    input_axes = inputs.split(",")
    if len(input_axes) < 2:
        return NotImplemented
    y = _einsum_with_matrix(contract, operands[0], input_axes[0], operands[1], input_axes[1], output)
    if y is NotImplemented:
        y = _einsum_with_matrix(contract, operands[1], input_axes[1], operands[0], input_axes[0], output)
    return y


def _einsum_with_matrix(contract: Contract, x: Any, x_axes: str, w: Any, w_axes: str, output: str) -> Any:
    """The einsum, if `w` is a matrix that shares just one axis with `x`, and that axis is summed."""
    shared = [letter for letter in w_axes if letter in x_axes]
    if len(w_axes) != 2 or len(shared) != 1:
        return NotImplemented
    (summed,) = shared
    if x_axes.count(summed) != 1 or summed in output:
        return NotImplemented
    before, after = x_axes.split(summed)
    summed_dim = -len(after) - 1 if "..." in before else len(before)
    y = contract(x.movedim(summed_dim, -1), w, w_axes.index(summed))
    if y is NotImplemented:
        return y
    y_axes = before + after + w_axes.replace(summed, "")
    return torch.einsum(f"{y_axes}->{output}", y)


#: By the name of the torch function or ATen op.
MATMULS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "__rmatmul__": lambda contract, right, left: _matmul(contract, left, right),
    "mm": _mm,
    "mv": _mv,
    "addmm": _addmm,
    "einsum": _einsum,
}
