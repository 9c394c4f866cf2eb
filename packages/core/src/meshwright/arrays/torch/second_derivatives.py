"""Double backward for kernels.

An ordinary backward pass goes through the kernel. One with `create_graph` goes through torch's own operations.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

__all__ = ["matmul_double_backward", "reference_double_backward"]


def reference_double_backward(y: Tensor, reference: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Give a kernel's result a second derivative, by way of the op's reference.

    Args:
        y: The kernel's result, which equals `reference(*inputs)`.
        reference: The same function in torch's own operations.
        *inputs: Its arguments. They are saved for the backward pass, so the kernel should be one that saves them too.
    """
    return _with_double_backward(y, partial(_reference_gradients, reference), inputs, saved=inputs)


def matmul_double_backward(y: Tensor, x: Tensor, weight: Callable[[torch.dtype], Tensor]) -> Tensor:
    """Give a kernel's matmul with a frozen weight a second derivative, without saving its input.

    Args:
        y: The kernel's result, which equals `x @ weight(dtype).T`.
        x: The matmul's input.
        weight: Returns the dense weight in a given dtype.
    """

    def gradients(grad_output: Tensor) -> list[Tensor]:
        return [grad_output @ weight(grad_output.dtype)]

    return _with_double_backward(y, gradients, (x,), saved=())


def _with_double_backward(
    y: Tensor, gradients: Callable[..., Any], inputs: Sequence[Any], saved: Sequence[Any]
) -> Tensor:
    """Under `create_graph`, the gradients of the `inputs` are then `gradients(grad_output, *saved)`."""
    if not y.requires_grad or torch.compiler.is_compiling():  # Compiled code has no second derivative at all.
        return y
    result: Tensor = _apply(y, gradients, saved, *inputs)
    return result


def _reference_gradients(reference: Callable[..., Tensor], grad_output: Tensor, *inputs: Any) -> list[Tensor | None]:
    # Views, so that each gets only its own gradient, even if one was computed from another.
    views: list[Any] = [x if x is None else x.view_as(x) for x in inputs]
    needs_grad = [x is not None and x.requires_grad for x in views]
    sources = [x for x, needed in zip(views, needs_grad, strict=True) if needed]
    gradients = iter(torch.autograd.grad(reference(*views), sources, grad_output, create_graph=True))
    return [next(gradients) if needed else None for needed in needs_grad]


class _DoubleBackward(torch.autograd.Function):
    """Passes the gradient on to the kernel's result, or under `create_graph` straight to the kernel's inputs."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, gradients: Callable[..., Any], saved: Sequence[Any], *inputs: Any) -> Tensor:
        ctx.gradients = gradients
        ctx.input_count = len(inputs)
        ctx.save_for_backward(*saved)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            return None, None, None, *ctx.gradients(grad_output, *ctx.saved_tensors)
        return grad_output, None, None, *[None] * ctx.input_count


_apply: Any = _DoubleBackward.apply
