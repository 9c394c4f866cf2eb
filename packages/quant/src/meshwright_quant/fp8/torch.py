"""The state of delayed scaling in PyTorch: buffers, which move on after each step of the model's optimizer."""

from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from meshwright.runtime.run import active
from meshwright_quant.fake_quant import AMAX, HISTORY, SCALE
from meshwright_quant.fp8.recipes import DelayedScaling, layers_with_delayed_scaling

_models: WeakSet[nn.Module] = WeakSet()


def update_after_optimizer_steps(model: nn.Module) -> None:
    _register(model)
    model.register_forward_pre_hook(_register)  # For copies of the model.


def _register(model: nn.Module, *unused: Any) -> None:
    if not torch.compiler.is_compiling():
        _hook_optimizers()
        _models.add(model)


@cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Any, *unused: Any) -> None:
    for model in _models_of(optimizer):
        for recipe, layers in layers_with_delayed_scaling(model).items():
            update(recipe, layers)


def _models_of(optimizer: Any) -> list[nn.Module]:
    """Those of which it has a parameter, in the order in which it has them. That is the same in all processes."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}
    first_positions = {}
    for model in _models:
        position = next((positions[id(p)] for p in model.parameters() if id(p) in positions), None)
        if position is not None:
            first_positions[model] = position
    return sorted(first_positions, key=first_positions.__getitem__)


@torch.no_grad()
def update(recipe: DelayedScaling, layers: list[nn.Module]) -> None:
    """All layers at once, with one all-reduce."""
    buffers_by_kind = [[layer.get_buffer(name) for layer in layers] for name in (SCALE, HISTORY, AMAX)]
    scale, history, amax = map(_stacked, buffers_by_kind)
    if active.run is not None:
        amax = active.run.all_reduce_max(amax)
    for buffers, values in zip(buffers_by_kind, recipe.next_state(scale, history, amax), strict=True):
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(value)


def _stacked(buffers: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([buffer.to(buffers[0].device) for buffer in buffers]).float()
