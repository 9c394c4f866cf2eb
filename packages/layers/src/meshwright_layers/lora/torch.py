"""The LoRA layer for PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn

from meshwright import ops
from meshwright.arrays.torch import autocast
from meshwright.linear import LinearLayout
from meshwright_layers.joined import Projection
from meshwright_layers.joined.torch import is_large, projection_of, try_joined
from meshwright_layers.options import LoraOptions


class LoraLinear(nn.Module):
    """base(x) + scale * dropout(x) Aᵀ Bᵀ. Dropout draws from torch's generator, not from `seed`."""

    def __init__(self, base: Any, layout: LinearLayout, a: Tensor, b: Tensor, options: LoraOptions, seed: int) -> None:
        super().__init__()
        self.base, self.layout, self.scale, self.rate = base, layout, options.scale, options.dropout
        self.in_features, self.out_features = layout.in_features, layout.out_features
        self.lora_A, self.lora_B = nn.Parameter(a), nn.Parameter(b)

    def linear_layout(self) -> LinearLayout:
        return self.layout

    @property
    def weight(self) -> Tensor:
        """The adapted weight, so that a parent that reads it and never calls the layer still trains it."""
        weight: Tensor = self.base.weight
        update = self.scale * self.lora_B @ self.lora_A
        return weight + (update.T if self.layout.transposed else update).to(weight.dtype)

    @property
    def bias(self) -> Any:
        return self.base.bias

    def as_projection(self) -> Projection | None:
        base = None if self.rate and self.training else projection_of(self.base)
        return base and Projection(base.weight, base.bias, self.lora_A, self.lora_B, self.scale)

    def forward(self, x: Tensor, *sizes: Tensor) -> Tensor:
        if not sizes and is_large(x) and (outputs := try_joined([self.as_projection()], x)):
            return outputs[0].contiguous()
        x = autocast(x)
        y: Tensor = self.base(x, *sizes)
        dropped = nn.functional.dropout(x, self.rate, self.training) if self.rate else x
        if sizes:
            return y.add(
                ops.grouped_matmul(ops.grouped_matmul(dropped, self.lora_A, *sizes), self.lora_B, *sizes),
                alpha=self.scale,
            )
        low = dropped.reshape(-1, self.in_features).to(y.dtype) @ self.lora_A.to(y.dtype).T
        flat = torch.addmm(y.reshape(-1, self.out_features), low, self.lora_B.to(y.dtype).T, alpha=self.scale)
        return flat.view(y.shape)

    def extra_repr(self) -> str:
        return f"rank={self.lora_A.shape[-2]}, scale={self.scale:g}, dropout={self.rate:g}"
