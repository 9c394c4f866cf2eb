"""A quantized matmul that dequantizes in each pass, and saves only codes and scales between them."""

from typing import Any

import torch
from torch import Tensor

from meshwright import QuantizedArray
from meshwright.arrays.torch import exact


def quantized_matmul(x: Tensor, weight: QuantizedArray) -> Tensor:
    extras = [weight.extras[name] for name in weight.quantizer.extra_arrays]
    rows = x.reshape(-1, x.shape[-1])
    y: Tensor = _apply(rows, weight.quantizer, weight.codes, weight.scales, weight.scale_table, *extras)
    return y.view(*x.shape[:-1], y.shape[-1])


def _dense(quantizer: Any, in_features: int, arrays: Any, dtype: torch.dtype) -> Tensor:
    codes, scales, table, *extras = arrays
    by_name = dict(zip(quantizer.extra_arrays, extras, strict=True))
    dense: Tensor = QuantizedArray(codes, scales, in_features, quantizer, table, by_name).dequantize(dtype)
    return dense


class _QuantizedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, quantizer: Any, *arrays: Tensor | None) -> Tensor:
        ctx.quantizer = quantizer
        ctx.in_features = x.shape[1]
        ctx.save_for_backward(*arrays)
        return torch.mm(x, _dense(quantizer, x.shape[1], arrays, x.dtype).T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        arrays = ctx.saved_tensors
        with exact(dy):
            dx = dy @ _dense(ctx.quantizer, ctx.in_features, arrays, dy.dtype)
        return dx, None, *(None for _ in arrays)


_apply: Any = _QuantizedMatmul.apply
