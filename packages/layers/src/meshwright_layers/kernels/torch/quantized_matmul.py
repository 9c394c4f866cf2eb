"""A quantized matmul that dequantizes in each pass, and saves only codes and scales between them."""

from typing import Any

import torch
from torch import Tensor

from meshwright import QuantizedArray
from meshwright.arrays.torch import exact


def quantized_matmul(x: Tensor, weight: QuantizedArray) -> Tensor:
    y: Tensor = _apply(x.reshape(-1, x.shape[-1]), weight.codes, weight.scales, weight.scale_table, weight.quantizer)
    return y.view(*x.shape[:-1], y.shape[-1])


class _QuantizedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, table: Tensor | None, quantizer: Any) -> Tensor:
        ctx.quantizer = quantizer
        ctx.in_features = x.shape[1]
        ctx.save_for_backward(codes, scales, table)
        dense = QuantizedArray(codes, scales, x.shape[1], quantizer, table).dequantize(x.dtype)
        return torch.mm(x, dense.T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales, table = ctx.saved_tensors
        with exact(dy):
            dense = QuantizedArray(codes, scales, ctx.in_features, ctx.quantizer, table).dequantize(dy.dtype)
            return dy @ dense, None, None, None, None


_apply: Any = _QuantizedMatmul.apply
