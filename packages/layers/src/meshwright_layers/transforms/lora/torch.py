"""The LoRA layer for PyTorch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import ops
from meshwright.arrays.torch import autocast
from meshwright.experts import GROUPED_KERNEL
from meshwright.linear import LinearLayout
from meshwright_layers.nn.fused_projections import Projection
from meshwright_layers.nn.fused_projections.torch import is_large, projection_of, try_fused
from meshwright_layers.options import LoraOptions


class LoraLinear(nn.Module):
    """A linear layer with a LoRA adapter: base(x) + scale * dropout(x) Aᵀ Bᵀ.

    Dropout draws from torch's generator, not from `seed`.
    """

    def __init__(self, base: Any, layout: LinearLayout, a: Tensor, b: Tensor, options: LoraOptions, seed: int) -> None:
        super().__init__()
        self.base = base
        self.layout = layout
        self.scale = options.scale
        self.rate = options.dropout
        self.in_features = layout.in_features
        self.out_features = layout.out_features
        self.lora_A = nn.Parameter(a)
        self.lora_B = nn.Parameter(b)
        _exchange_hooks(self, base)  # A hook on the layer must see its whole output.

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
        """The layer as a fused projection takes it. None if dropout, or the base layer, rules that out."""
        base = None if self.rate and self.training else projection_of(self.base)
        if base is None:
            return None
        return Projection(base.weight, base.bias, self.lora_A, self.lora_B, self.scale)

    def forward(self, x: Tensor, *group_sizes: Tensor) -> Tensor:
        """A stack of experts also takes `group_sizes`, the number of tokens for each."""
        if not group_sizes and is_large(x):
            outputs = try_fused([self.as_projection()], x)
            if outputs:
                return outputs[0].contiguous()
        x = autocast(x)
        y: Tensor = self.base(x, *group_sizes)
        dropped = nn.functional.dropout(x, self.rate, self.training) if self.rate else x
        if group_sizes:
            kernel = GROUPED_KERNEL.get(self)
            low_rank = ops.grouped_matmul(dropped, self.lora_A, *group_sizes, implementation=kernel)
            update = ops.grouped_matmul(low_rank, self.lora_B, *group_sizes, implementation=kernel)
            return y.add(update, alpha=self.scale)
        low_rank = dropped.reshape(-1, self.in_features).to(y.dtype) @ self.lora_A.to(y.dtype).T
        flat = torch.addmm(y.reshape(-1, self.out_features), low_rank, self.lora_B.to(y.dtype).T, alpha=self.scale)
        return flat.view(y.shape)

    def extra_repr(self) -> str:
        return f"rank={self.lora_A.shape[-2]}, scale={self.scale:g}, dropout={self.rate:g}"


def is_evaluating(model: nn.Module) -> bool:
    return not model.training


def without_adapter(layer: LoraLinear) -> Any:
    _exchange_hooks(layer, layer.base)
    return layer.base


def dense_layer(quantized: Any, weight: Tensor, dtype: str | None) -> nn.Linear:
    """An `nn.Linear` with this (out, in) weight, and a quantized layer's bias and hooks."""
    out_features, in_features = weight.shape
    torch_dtype = getattr(torch, dtype) if dtype else quantized.dense_like.dtype
    layer = nn.Linear(in_features, out_features, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.to(torch_dtype))
    layer.bias = quantized.bias
    _exchange_hooks(layer, quantized)
    return layer.train(quantized.training)


def unwrap(module: nn.Module) -> None:
    """Undo `wrap_forward`, and the patch of `save_pretrained`."""
    for name in ("forward", "save_pretrained"):
        method = vars(module).get(name)
        while _is_our_wrapper(method):
            method = getattr(method, "__wrapped__", None)
        class_function = getattr(type(module), name, None)
        is_from_class = class_function is not None and getattr(method, "__func__", None) is class_function
        if method is None or is_from_class:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = method


def _is_our_wrapper(method: Any) -> bool:
    return isinstance(method, partial) and getattr(method.func, "__module__", "").startswith("meshwright")


def _exchange_hooks(one: nn.Module, other: nn.Module) -> None:
    """The dictionaries of hooks themselves change places, so that the hooks' handles still remove them."""
    for key in vars(nn.Module()):
        if key.startswith(("_forward_", "_backward_")) or key == "_is_full_backward_hook":
            vars(one)[key], vars(other)[key] = vars(other)[key], vars(one)[key]
