"""LayerNorm and RMSNorm that save only their input for the backward pass, and no f32 copies of it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.arrays import widen


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, kind: str, eps: float, zero_centered: bool
) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    if weight is not None:
        weight = weight.to(wide) + 1 if zero_centered else weight.to(wide)
    bias = None if bias is None else bias.to(wide)
    if kind == "layernorm":
        # Only the CPU kernel takes a half-precision input beside f32 parameters.
        can_mix_dtypes = x.is_cpu and weight is not None
        normed = torch.nn.functional.layer_norm(x if can_mix_dtypes else widen(x), x.shape[-1:], weight, bias, eps)
        return normed.to(x.dtype)
    if bias is None:
        y: Tensor = _apply(x, weight, eps)
        return y
    return torch.add(_apply(widen(x), weight, eps), bias).to(x.dtype)


def _wide_copy(x: Tensor) -> Tensor:
    """A copy to work on in place, which saves a CPU half its passes over memory."""
    return x.to(torch.promote_types(x.dtype, torch.float32), copy=True)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        y = _wide_copy(x)
        mean_square = torch.linalg.vector_norm(y, dim=-1, keepdim=True).square() / x.shape[-1]
        inverse_rms = (mean_square + eps).rsqrt()
        ctx.save_for_backward(x, weight, inverse_rms)
        y.mul_(inverse_rms)
        if weight is not None:
            y.mul_(weight)
        # Compiled by torch 2.11, the result of an operation in place would get no gradient.
        return y.to(x.dtype).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        normed = _wide_copy(x).mul_(inverse_rms)
        dy = _wide_copy(dy)
        d_weight = (dy * normed).reshape(-1, x.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
        if weight is not None:
            dy.mul_(weight)
        projection = (dy * normed).mean(-1, keepdim=True)
        dx = dy.addcmul_(normed, projection, value=-1).mul_(inverse_rms)
        return dx.to(x.dtype), d_weight, None


_apply: Any = _RMSNorm.apply
