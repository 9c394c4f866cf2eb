"""An ordinary backward pass goes through the kernel. One with `create_graph` goes through torch's own operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

__all__ = ["like_product", "like_reference"]


def like_reference(y: Tensor, reference: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """`y`, which a kernel that keeps its inputs has computed, and which equals `reference(*inputs)`."""
    return _with_detour(y, partial(_through, reference), inputs, inputs)


def like_product(y: Tensor, x: Tensor, weight: Callable[[torch.dtype], Tensor]) -> Tensor:
    """`y`, which equals `x @ weight(dtype).T` for a frozen weight. `x` is not kept."""
    return _with_detour(y, lambda dy: [dy @ weight(dy.dtype)], (x,), ())


def _with_detour(y: Tensor, gradients: Callable[..., Any], inputs: Sequence[Any], kept: Sequence[Any]) -> Tensor:
    if not y.requires_grad or torch.compiler.is_compiling():  # Compiled code has no second derivative at all.
        return y
    result: Tensor = _apply(y, gradients, kept, *inputs)
    return result


def _through(reference: Callable[..., Tensor], dy: Tensor, *inputs: Any) -> list[Tensor | None]:
    # Views, so that each gets only its own gradient, even if one was computed from another.
    views: list[Any] = [x if x is None else x.view_as(x) for x in inputs]
    wanted = [x is not None and x.requires_grad for x in views]
    sources = [x for x, is_wanted in zip(views, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(reference(*views), sources, dy, create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


class _Detour(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, gradients: Callable[..., Any], kept: Sequence[Any], *inputs: Any) -> Tensor:
        ctx.gradients = gradients
        ctx.count = len(inputs)
        ctx.save_for_backward(*kept)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            return None, None, None, *ctx.gradients(dy, *ctx.saved_tensors)
        return dy, None, None, *[None] * ctx.count


_apply: Any = _Detour.apply
