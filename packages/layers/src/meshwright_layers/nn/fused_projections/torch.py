"""Joined projections in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import QuantizedArray
from meshwright.arrays.torch import are_plain, autocast, exact, is_transformed, selecting
from meshwright.modules.torch import has_hooks
from meshwright_layers.nn import fused_projections
from meshwright_layers.nn.fused_projections import Projection

_RECIPE = "meshwright_recipe"


def project(layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    """Each layer's output. They may be views of one array."""
    return (is_large(x) and try_joined([projection_of(layer) for layer in layers], x)) or [layer(x) for layer in layers]


def project_made(layer: Any, make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """layer(make(*sources)), for a cheap function that keeps its sources anyway. An adapter then keeps no input."""
    x = make(*sources)
    found = is_large(x) and try_joined([projection_of(layer)], x, (make, sources))
    return found[0].contiguous() if found else layer(x)


def remade(make: Callable[..., Tensor], *sources: Tensor | None) -> Tensor:
    """make(*sources), for a cheap function that keeps its sources anyway. On an accelerator, the layers that read the
    result make it again for their backward pass, and do not keep it.
    """
    x = make(*sources)
    if torch.is_grad_enabled() and not x.is_cpu and is_large(x):
        setattr(x, _RECIPE, (x._version, make, sources))
    return x


def is_large(x: Tensor) -> bool:
    """A compiler, a transform, and a block that keeps some of its products, must see each product for itself.

    On an accelerator, any pass that trains counts as large: it would otherwise keep a cast copy of every weight.
    """
    if torch.compiler.is_compiling() or selecting.is_on or is_transformed():
        return False
    return fused_projections.has_many_rows(x) or (
        torch.is_grad_enabled() and not (x.is_cpu or x.is_meta) and x.numel() > 0
    )


def projection_of(layer: Any) -> Projection | None:
    """None if calling the layer would do more, as with a hook, a named kernel, FP8 or tensor parallelism."""
    if "forward" in vars(layer) or has_hooks(layer):
        return None
    if type(layer) is nn.Linear:
        return Projection(layer.weight, layer.bias)
    found = layer.as_projection() if "as_projection" in vars(type(layer)) else None
    return found and Projection(*found)


def try_joined(projections: list[Any], x: Tensor, recipe: Any = None) -> list[Tensor] | None:
    if not fused_projections.is_worth_joining(x, projections):
        return None
    x = autocast(x)
    flat = [part for it in projections for part in it]
    if recipe is None and (note := getattr(x, _RECIPE, None)) is not None and note[0] == x._version:
        recipe = note[1:]
    if x.is_meta or not are_plain(x, *flat):
        return None
    outputs = _apply(x.reshape(-1, x.shape[-1]), recipe, *flat)
    return [y.unflatten(0, x.shape[:-1]) for y in outputs]


def _own(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy that keeps no larger array alive."""
    return x if x._base is None else x.clone(memory_format=torch.contiguous_format)


def _grouped(flat: Sequence[Any]) -> list[Projection]:
    size = len(Projection._fields)
    return [Projection(*flat[start : start + size]) for start in range(0, len(flat), size)]


def _differentiable_backward(
    dys: Sequence[Tensor], x: Any, projections: Sequence[Projection], wanted: Sequence[Projection]
) -> tuple[Any, list[Projection]]:
    """The same gradients from torch's own operations, for a second derivative."""
    dx: Any = 0
    found = []
    for dy, it, wants in zip(dys, projections, wanted, strict=True):
        weight = it.weight.dequantize(dy.dtype) if isinstance(it.weight, QuantizedArray) else it.weight.to(dy.dtype)
        dx = dx + dy @ weight
        gradients = Projection(dy.T @ x if wants.weight else None, dy.sum(0) if wants.bias else None)
        if it.a is not None and it.b is not None:
            a = it.a.to(dy.dtype)
            scaled = dy if it.scale is None else dy * it.scale
            d_low = scaled @ it.b.to(dy.dtype)
            dx = dx + d_low @ a
            gradients = gradients._replace(a=d_low.T @ x, b=scaled.T @ (x @ a.T))
        found.append(gradients)
    return dx, found


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, recipe: Any, *flat: Any) -> tuple[Tensor, ...]:
        with exact(x):
            outputs, low = fused_projections.forward(_own, x, _grouped(flat))
        needs_input = low.shape[1] or any(it.weight for it in _grouped(ctx.needs_input_grad[2:]))
        # FSDP2 frees and refills a parameter's memory, so the parts of a quantized weight are kept as they are.
        ctx.others = [None if isinstance(it, Tensor) else it for it in flat]
        ctx.make, sources = (recipe or (None, (x,))) if needs_input else (None, (None,))
        ctx.save_for_backward(low, *[it if isinstance(it, Tensor) else None for it in flat], *sources)
        # Detached, so that autograd does not take them for views, which nothing could then change in place.
        return tuple(y.detach() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Any, ...]:
        low, *saved = ctx.saved_tensors
        count = len(ctx.others)
        x = saved[-1] if ctx.make is None else ctx.make(*saved[count:]).to(low.dtype).flatten(0, -2)
        projections = _grouped([kept if it is None else it for kept, it in zip(ctx.others, saved[:count], strict=True)])
        wanted = ctx.needs_input_grad[0], _grouped(ctx.needs_input_grad[2:])
        with exact(low):
            if torch.is_grad_enabled():
                dx, found = _differentiable_backward(slopes, x, projections, wanted[1])
            else:
                dx, found = fused_projections.backward(slopes, x, low, projections, wanted)
        return dx, None, *[part for it in found for part in it]


_apply: Any = _Joined.apply
