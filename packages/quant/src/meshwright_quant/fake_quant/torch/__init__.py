"""Fake quantization in PyTorch. The layer keeps its class, parameters and hooks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from meshwright import UsageError, ops
from meshwright.arrays.torch import autocast, exact
from meshwright.experts import GROUPED_KERNEL, add_group_bias
from meshwright.linear import LinearLayout
from meshwright.modules import LAYOUT
from meshwright.modules.keys import Key
from meshwright.runtime.run import active
from meshwright_quant.fake_quant import AMAX, SCALE, SCHEME, LayerContext, Scheme
from meshwright_quant.fake_quant.torch.hardware import dense_matmul, has_fp8, rounded_matmul

__all__ = ["convert", "has_fp8"]

# The scheme of the last forward pass that may be recomputed.
_LAST_SCHEME = Key[Scheme | None]("last")
_tracker = ModuleTracker()


def convert(layer: Any, layout: LinearLayout, scheme: Scheme, state: Mapping[str, Any] = {}) -> None:
    LAYOUT.set(layer, layout)
    SCHEME.set(layer, scheme)
    _LAST_SCHEME.set(layer, scheme)
    for name, value in state.items():
        device = "cpu" if layer.weight.is_meta else layer.weight.device
        layer.register_buffer(name, torch.tensor(value, device=device))
    layer.forward = partial(_forward, layer)
    layer.register_forward_pre_hook(_prevent_fast_path)


def _prevent_fast_path(layer: Any, inputs: Any) -> None:
    """Without a hook inside it, `nn.TransformerEncoderLayer` evaluates from the weights alone."""


def _forward(layer: Any, /, *args: Tensor, **kwargs: Tensor) -> Any:
    scheme = _scheme_of_this_pass(layer)
    if scheme is None:
        return type(layer).forward(layer, *args, **kwargs)
    layout = LAYOUT.of(layer)
    x, *group_sizes = [*args, *kwargs.values()]
    x = autocast(x)
    weight = layer.weight.mT if layout.transposed else layer.weight
    weight = weight.to(x.dtype)
    context = LayerContext(
        rounded_matmul,
        dense_matmul,
        tp_splits_in=weight.shape[-1] != layout.in_features,
        tp_splits_out=weight.shape[-2] != layout.out_features,
        # Every process has a loss of its own, and their gradients are averaged later.
        gradient_factor=1 if active.run is None else active.run.batch_shards * active.run.length_shards,
    )
    if group_sizes:
        operands = scheme.for_experts(context, x, weight)
        y = ops.grouped_matmul(*operands, *group_sizes, implementation=GROUPED_KERNEL.get(layer))
        return add_group_bias(y, layer.bias, *group_sizes)
    scale = getattr(layer, SCALE) if scheme.has_delayed_state else None
    amax = getattr(layer, AMAX) if scheme.has_delayed_state else None
    if scale is not None and scale.dtype.itemsize < 4:
        raise UsageError(
            f"The model was cast to {scale.dtype}, and its FP8 scales too. Use precision.fallback instead."
        )
    with exact(x):
        y, operand_amaxes = _linear(x.reshape(-1, x.shape[-1]), weight, scale, amax, scheme, context)
    if amax is not None and torch.is_grad_enabled():
        amax[:2] = torch.maximum(amax[:2], operand_amaxes.detach())
    y = y.view(*x.shape[:-1], weight.shape[0])
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


def _scheme_of_this_pass(layer: Any) -> Scheme | None:
    """Gradient checkpointing runs a layer again in the backward pass, when its `fp8_autocast` may have ended."""
    if torch.compiler.is_compiling():
        return SCHEME.of(layer).current()
    if _tracker.is_bw:
        return _LAST_SCHEME.of(layer)
    scheme = SCHEME.of(layer).current()
    may_be_recomputed = torch.is_grad_enabled() or layer.training  # A reentrant checkpoint begins without gradients.
    if may_be_recomputed and _LAST_SCHEME.of(layer) is not scheme:  # Setting a module's attribute is slow.
        _LAST_SCHEME.set(layer, scheme)
    return scheme


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Any, amax: Any, scheme: Scheme, context: LayerContext
    ) -> Any:
        y, saved, operand_amaxes = scheme.forward(context, x, weight, scale)
        ctx.scheme = scheme
        ctx.layer_context = context
        ctx.amax = amax
        ctx.save_for_backward(*saved)
        y = y.to(x.dtype).detach()
        return y, (x.new_zeros(()) if operand_amaxes is None else operand_amaxes)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, unused: Tensor) -> Any:
        with exact(grad_output):
            grad_x, grad_weight, gradient_amax = ctx.scheme.backward(
                ctx.layer_context,
                ctx.saved_tensors,
                grad_output,
                needs_grad_x=ctx.needs_input_grad[0],
                needs_grad_weight=ctx.needs_input_grad[1],
            )
        if gradient_amax is not None:
            ctx.amax[2] = torch.maximum(ctx.amax[2], gradient_amax)
        if grad_x is not None:
            grad_x = grad_x.to(grad_output.dtype)
        if grad_weight is not None:
            grad_weight = grad_weight.to(grad_output.dtype)
        return grad_x, grad_weight, None, None, None, None


_linear: Any = _Linear.apply
