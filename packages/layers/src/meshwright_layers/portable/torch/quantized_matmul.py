"""A quantized product that dequantizes in each pass, and keeps only codes and scales between them."""

from typing import Any

import torch
from torch import Tensor

from meshwright import QuantizedArray
from meshwright.arrays.torch import exact


def quantized_matmul(x: Tensor, weight: QuantizedArray) -> Tensor:
    y: Tensor = _apply(x.reshape(-1, x.shape[-1]), weight.codes, weight.scales, weight.quantizer)
    return y.view(*x.shape[:-1], y.shape[-1])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, quantizer: Any) -> Tensor:
        ctx.quantizer, ctx.in_features = quantizer, x.shape[1]
        ctx.save_for_backward(codes, scales)
        return torch.mm(x, quantizer.dequantize(codes, scales, x.shape[1]).to(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = ctx.saved_tensors
        with exact(dy):
            return dy @ ctx.quantizer.dequantize(codes, scales, ctx.in_features).to(dy.dtype), None, None, None


_apply: Any = _Product.apply
