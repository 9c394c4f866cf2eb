"""Rounded products in PyTorch. The layer keeps its class, parameters and hooks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from meshwright import UsageError, ops
from meshwright.arrays.torch import autocast, exact
from meshwright.experts import GROUPED_KERNEL
from meshwright.linear import LinearLayout
from meshwright.modules import LAYOUT
from meshwright.runtime.run import active
from meshwright_quant.fake_quant import AMAX, SCALE, Scheme, Site
from meshwright_quant.fake_quant.torch.hardware import dense, has_fp8, multiply
from meshwright_quant.fp8.context import scheme_now
from meshwright_quant.fp8.recipes import DelayedScaling

__all__ = ["convert", "has_fp8"]

_passes = ModuleTracker()


def convert(layer: Any, layout: LinearLayout, scheme: Scheme, state: Mapping[str, Any] = {}) -> None:
    LAYOUT.set(layer, layout)
    layer.meshwright_scheme = scheme
    layer.meshwright_last = scheme
    for name, value in state.items():
        layer.register_buffer(name, torch.tensor(value, device="cpu" if layer.weight.is_meta else layer.weight.device))
    layer.forward = partial(_forward, layer)
    layer.register_forward_pre_hook(_be_called)


def _be_called(layer: Any, inputs: Any) -> None:
    """Without a hook inside it, `nn.TransformerEncoderLayer` evaluates from the weights alone."""


def _forward(layer: Any, /, *args: Tensor, **kwargs: Tensor) -> Any:
    if (scheme := _scheme_of(layer)) is None:
        return type(layer).forward(layer, *args, **kwargs)
    layout = LAYOUT.of(layer)
    x, *sizes = (*args, *kwargs.values())
    x = autocast(x)
    weight = (layer.weight.mT if layout.transposed else layer.weight).to(x.dtype)
    # Every process has a loss of its own, and their gradients are averaged later.
    inflation = 1 if active.run is None else active.run.batch_shards * active.run.length_shards
    site = Site(
        multiply, dense, weight.shape[-1] != layout.in_features, weight.shape[-2] != layout.out_features, inflation
    )
    if sizes:
        return ops.grouped_matmul(
            *scheme.for_experts(site, x, weight), *sizes, implementation=GROUPED_KERNEL.get(layer)
        )
    scale, amax = (getattr(layer, SCALE), getattr(layer, AMAX)) if isinstance(scheme, DelayedScaling) else (None, None)
    if scale is not None and scale.dtype.itemsize < 4:
        raise UsageError(
            f"The model was cast to {scale.dtype}, and its FP8 scales too. Use precision.fallback instead."
        )
    with exact(x):
        y, seen = _apply(x.reshape(-1, x.shape[-1]), weight, scale, amax, scheme, site)
    if amax is not None and torch.is_grad_enabled():
        amax[:2] = torch.maximum(amax[:2], seen.detach())
    y = y.view(*x.shape[:-1], weight.shape[0])
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


def _scheme_of(layer: Any) -> Any:
    """A block is recomputed in the backward pass, by when the `fp8_autocast` that it ran under may have ended."""
    if torch.compiler.is_compiling():
        return scheme_now(layer.meshwright_scheme)
    if _passes.is_bw:
        return layer.meshwright_last
    scheme = scheme_now(layer.meshwright_scheme)
    if torch.is_grad_enabled() or layer.training:  # A reentrant checkpoint's first pass has no gradients.
        vars(layer)["meshwright_last"] = scheme
    return scheme


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Any, amax: Any, scheme: Scheme, site: Site) -> Any:
        y, saved, seen = scheme.forward(site, x, weight, scale)
        ctx.scheme = scheme
        ctx.site = site
        ctx.amax = amax
        ctx.save_for_backward(*saved)
        return y.to(x.dtype).detach(), x.new_zeros(()) if seen is None else seen

    @staticmethod
    def backward(ctx: Any, dy: Tensor, unused: Tensor) -> Any:
        with exact(dy):
            dx, dw, seen = ctx.scheme.backward(ctx.site, ctx.saved_tensors, dy, ctx.needs_input_grad[:2])
        if seen is not None:
            ctx.amax[2] = torch.maximum(ctx.amax[2], seen)
        return *(None if each is None else each.to(dy.dtype) for each in (dx, dw)), None, None, None, None


_apply: Any = _Product.apply
