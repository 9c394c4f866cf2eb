"""A gated activation whose backward pass computes the activation again, where autograd would save it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional


def gated_activation(gate: Tensor, up: Tensor, *, activation: str) -> Tensor:
    y: Tensor = _apply(gate, up.view_as(up), activation)
    return y


def _activate(gate: Tensor, activation: str) -> Tensor:
    if activation.startswith("gelu"):
        return functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh")
    return functional.silu(gate) if activation == "silu" else functional.relu(gate)


def _activation_backward(dy: Tensor, gate: Tensor, activation: str) -> Any:
    if activation.startswith("gelu"):
        return torch.ops.aten.gelu_backward(dy, gate, approximate="none" if activation == "gelu" else "tanh")
    return torch.ops.aten.silu_backward(dy, gate) if activation == "silu" else dy * (gate > 0)


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        # Compiled by torch 2.11, the result of an operation in place would get no gradient.
        return _activate(gate, activation).mul_(up).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        d_gate = _activation_backward(dy * up, gate, ctx.activation)
        d_up = _activate(gate, ctx.activation).mul_(dy)
        return d_gate, d_up, None


_apply: Any = _GatedActivation.apply
