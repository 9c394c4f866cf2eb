"""Fused projections in PyTorch.

A *recipe* is a cheap function and its arguments, from which the backward pass computes the input again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import QuantizedArray
from meshwright.arrays.torch import are_plain, autocast, exact, is_transformed, selective_checkpointing
from meshwright.modules.keys import INT16
from meshwright.modules.torch import has_hooks
from meshwright_layers.nn import fused_projections
from meshwright_layers.nn.fused_projections import Projection

# The attribute of a tensor that has its version, the hooks for saved tensors under which it was made, and its recipe.
_RECIPE = "meshwright_recipe"


def project(layers: Sequence[Any], x: Tensor) -> list[Tensor]:
    """Each layer's output, from one fused op where that is possible and faster. They may be views of one array."""
    if is_large(x):
        outputs = try_fused([projection_of(layer) for layer in layers], x)
        if outputs:
            return outputs
    return [layer(x) for layer in layers]


def project_recomputing_input(layer: Any, make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """`layer(make(*sources))`, for a cheap function that saves its sources anyway. An adapter then saves no input."""
    x = make(*sources)
    if is_large(x):
        outputs = try_fused([projection_of(layer)], x, (make, sources))
        if outputs:
            return outputs[0].contiguous()
    y: Tensor = layer(x)
    return y


def recompute_in_backward(make: Callable[..., Tensor], *sources: Tensor | None) -> Tensor:
    """`make(*sources)`, for a cheap function that saves its sources anyway.

    The layers that read the result compute it again for their backward pass, and do not save it.
    """
    x = make(*sources)
    if torch.is_grad_enabled() and is_large(x):
        setattr(x, _RECIPE, (x._version, _saving_hooks(), (make, sources)))
    return x


def is_large(x: Tensor) -> bool:
    """Whether the input has enough tokens to fuse.

    It never has under a compiler, a transform or selective gradient checkpointing, which must see each matmul. On an
    accelerator, any pass that trains counts as large: it would otherwise save a cast copy of every weight.
    """
    if torch.compiler.is_compiling() or selective_checkpointing.is_on or is_transformed():
        return False
    if fused_projections.has_many_rows(x):
        return True
    is_on_accelerator = not (x.is_cpu or x.is_meta)
    return torch.is_grad_enabled() and is_on_accelerator and x.numel() > 0


def projection_of(layer: Any) -> Projection | None:
    """The layer's arrays, or None if calling it would do more, as with a hook, a named kernel, FP8 or `mesh.tp`."""
    if "forward" in vars(layer) or has_hooks(layer):
        return None
    if type(layer) is nn.Linear:
        return Projection(layer.weight, layer.bias, int16=INT16.own(layer))
    if "as_projection" not in vars(type(layer)):
        return None
    fields = layer.as_projection()
    if fields is None or isinstance(fields, Projection):
        return fields
    return Projection(*fields)._replace(int16=INT16.own(layer))


def try_fused(projections: list[Any], x: Tensor, recipe: Any = None) -> list[Tensor] | None:
    """The outputs of the fused op, or None if the layers should be called one by one."""
    if None in projections:
        return None
    x = autocast(x)
    if not fused_projections.is_worth_fusing(x, projections):
        return None
    fields = [field for layer in projections for field in layer]
    if recipe is None:
        recipe = _recipe_of(x)
    if x.is_meta or not are_plain(x, *fields):
        return None
    outputs = _apply(x.reshape(-1, x.shape[-1]), recipe, *fields)
    return [y.unflatten(0, x.shape[:-1]) for y in outputs]


def _recipe_of(x: Tensor) -> Any:
    """None if it has none, or has been changed in place since.

    Nor does a recipe pass into a checkpointed region, whose second run is given the input without it.
    """
    attached = getattr(x, _RECIPE, None)
    if attached is None:
        return None
    version, hooks, recipe = attached
    return recipe if version == x._version and hooks == _saving_hooks() else None


def _saving_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)  # torch has no public way to ask.


def _copy_if_view(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Saving a view would keep the larger array alive."""
    return x if x._base is None else x.clone(memory_format=torch.contiguous_format)


def _as_projections(fields: Sequence[Any]) -> list[Projection]:
    size = len(Projection._fields)
    return [Projection(*fields[start : start + size]) for start in range(0, len(fields), size)]


def _differentiable_backward(
    grad_outputs: Sequence[Tensor], x: Any, projections: Sequence[Projection], needs_grad: Sequence[Projection]
) -> tuple[Any, list[Projection]]:
    """The same gradients from torch's own operations, for a second derivative."""
    dx: Any = 0
    gradients = []
    for dy, layer, needs in zip(grad_outputs, projections, needs_grad, strict=True):
        weight = layer.weight
        weight = weight.dequantize(dy.dtype) if isinstance(weight, QuantizedArray) else weight.to(dy.dtype)
        dx = dx + dy @ weight
        d_weight = dy.T @ x if needs.weight else None
        d_bias = dy.sum(0) if needs.bias else None
        if layer.a is None or layer.b is None:
            gradients.append(Projection(d_weight, d_bias))
            continue
        a = layer.a.to(dy.dtype)
        scaled_dy = dy if layer.scale is None else dy * layer.scale
        d_low_rank = scaled_dy @ layer.b.to(dy.dtype)
        dx = dx + d_low_rank @ a
        gradients.append(Projection(d_weight, d_bias, a=d_low_rank.T @ x, b=scaled_dy.T @ (x @ a.T)))
    return dx, gradients


class _FusedProjections(torch.autograd.Function):
    """It takes the fields of all its `Projection`s one after another, since autograd sees only top-level tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, recipe: Any, *fields: Any) -> tuple[Tensor, ...]:
        with exact(x):
            outputs, low_rank = fused_projections.forward(_copy_if_view, x, _as_projections(fields))
        has_adapters = low_rank.shape[1] > 0
        needs_input = has_adapters or any(needs.weight for needs in _as_projections(ctx.needs_input_grad[2:]))
        ctx.make = None
        sources: tuple[Any, ...]
        if not needs_input:
            sources = (None,)
        elif recipe is None:
            sources = (x,)
        else:
            ctx.make, sources = recipe
        # FSDP2 frees and refills a parameter's memory, so the arrays of a quantized weight are kept as they are.
        ctx.non_tensors = [None if isinstance(field, Tensor) else field for field in fields]
        tensors = [field if isinstance(field, Tensor) else None for field in fields]
        ctx.save_for_backward(low_rank, *tensors, *sources)
        # Detached, so that autograd does not take them for views, which nothing could then change in place.
        return tuple(y.detach() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...]:
        low_rank, *saved = ctx.saved_tensors
        tensors = saved[: len(ctx.non_tensors)]
        sources = saved[len(ctx.non_tensors) :]
        x = sources[0] if ctx.make is None else ctx.make(*sources).to(low_rank.dtype).flatten(0, -2)
        fields = [other if tensor is None else tensor for tensor, other in zip(tensors, ctx.non_tensors, strict=True)]
        projections = _as_projections(fields)
        needs_grad = _as_projections(ctx.needs_input_grad[2:])
        with exact(low_rank):
            if torch.is_grad_enabled():
                dx, gradients = _differentiable_backward(grad_outputs, x, projections, needs_grad)
            else:
                dx, gradients = fused_projections.backward(
                    grad_outputs, x, low_rank, projections, needs_grad, needs_input_grad=ctx.needs_input_grad[0]
                )
        return dx, None, *[gradient for layer in gradients for gradient in layer]


_apply: Any = _FusedProjections.apply
