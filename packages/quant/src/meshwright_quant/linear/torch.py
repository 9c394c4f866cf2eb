"""The quantized linear layer for PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn

from meshwright import QuantizedArray, ops
from meshwright.arrays.torch import autocast, is_transformed
from meshwright.arrays.torch.second_derivatives import matmul_double_backward
from meshwright.experts import GROUPED_KERNEL, add_group_bias
from meshwright.linear import LinearLayout


class QuantizedLinear(nn.Module):
    """Holds the parts of a quantized array as frozen parameters, and the dense layer's own bias."""

    codes: Tensor
    scales: Tensor
    dense_like: Tensor

    def __init__(self, dense: Any, layout: LinearLayout, parts: dict[str, Tensor], kernel: str | None) -> None:
        super().__init__()
        self.layout = layout
        self.implementation = kernel
        self.in_features = layout.in_features
        self.out_features = layout.out_features
        for role, part in parts.items():
            self.register_parameter(role, nn.Parameter(part.contiguous(), requires_grad=False))
        self.register_parameter("bias", dense.bias)
        # The user's hooks go on running, and their handles still remove them.
        hook_tables = {key: hooks for key, hooks in vars(dense).items() if key.startswith(("_forward_", "_backward_"))}
        vars(self).update(hook_tables)
        # Empty, and there to follow casts of the model, so that `weight` knows its dtype.
        self.register_buffer("dense_like", torch.empty(0, dtype=dense.weight.dtype, device="cpu"), persistent=False)

    def linear_layout(self) -> LinearLayout:
        return self.layout

    def quantized(self) -> QuantizedArray:
        assert self.layout.quantizer is not None
        quantizer = self.layout.quantizer
        if not quantizer.has_scale_table:  # The usual case, in half the time.
            extras = {name: getattr(self, name) for name in quantizer.extra_arrays}
            scales = self.scales.view(torch.float32)
            return QuantizedArray(self.codes, scales, self.in_features, quantizer, None, extras)
        parts = {role: getattr(self, role) for role in self.layout.parameters if role != "bias"}
        return QuantizedArray.from_parts(parts, self.in_features, quantizer)

    def as_projection(self) -> tuple[Any, ...] | None:
        """The weight and bias, for fused projections, or None if it must use its own kernel."""
        return None if self.implementation else (self.quantized(), self.bias)

    @property
    def weight(self) -> Tensor:
        """A dense copy, for parents that read a layer's weight and never call it."""
        weight: Tensor = self.quantized().dequantize(self.dense_like.dtype)
        return weight.mT if self.layout.transposed else weight

    def forward(self, x: Tensor, *group_sizes: Tensor) -> Any:
        x = autocast(x)
        weight = self.quantized()
        if group_sizes:
            y = ops.grouped_matmul(x, weight, *group_sizes, implementation=GROUPED_KERNEL.get(self))
            return add_group_bias(y, self.bias, *group_sizes)
        if is_transformed():
            y = ops.quantized_matmul(x, weight, implementation="reference")
        else:
            y = ops.quantized_matmul(x, weight, implementation=self.implementation)
            y = matmul_double_backward(y, x, weight.dequantize)
        bias: Any = self.bias
        return y if bias is None else y + bias.to(y.dtype)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, {self.layout.quantizer}"
