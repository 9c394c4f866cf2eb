"""PyTorch's own matmul."""

from torch import Tensor


def matmul(x: Tensor, weight: Tensor, *, transposed: bool) -> Tensor:
    return x @ (weight if transposed else weight.T).to(x.dtype)
