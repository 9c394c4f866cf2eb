"""Restates PyTorch's matrix products as x @ w.T. Each function gives NotImplemented where it cannot."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Sums the last axis of x with the given axis of a matrix, or gives NotImplemented.
Contract = Callable[[Any, Any, int], Any]


def _linear(contract: Contract, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    y = contract(input, weight, 1)
    return y if y is NotImplemented or bias is None else y + bias.to(y.dtype)


def _matmul(contract: Contract, input: Tensor, other: Tensor) -> Any:
    if (y := contract(input, other, 0)) is not NotImplemented or not isinstance(other, Tensor):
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
    if (y := _mm(contract, mat1, mat2)) is NotImplemented:
        return y
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else torch.add(y, input.to(y.dtype).expand_as(y), alpha=beta)


def _einsum(contract: Contract, equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        return NotImplemented
    inputs, output = equation.replace(" ", "").split("->")
    terms = list(zip(inputs.split(","), operands, strict=False))
    for (x_axes, x), (w_axes, w) in (terms, terms[::-1]) if len(terms) == 2 else ():
        shared = [letter for letter in w_axes if letter in x_axes]
        if len(w_axes) != 2 or len(shared) != 1 or x_axes.count(shared[0]) != 1 or shared[0] in output:
            continue
        before, after = x_axes.split(shared[0])
        others = before + after
        summed = -len(after) - 1 if "..." in before else len(before)
        y = contract(x.movedim(summed, -1), w, w_axes.index(shared[0]))
        if y is not NotImplemented:
            return torch.einsum(f"{others}{w_axes.replace(shared[0], '')}->{output}", y)
    return NotImplemented


PRODUCTS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "__rmatmul__": lambda contract, right, left: _matmul(contract, left, right),
    "mm": _mm,
    "mv": _mv,
    "addmm": _addmm,
    "einsum": _einsum,
}
