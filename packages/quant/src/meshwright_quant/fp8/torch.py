"""The state of delayed scaling in PyTorch: buffers, which move on after each step of the model's optimizer."""

from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from meshwright.runtime.run import active
from meshwright_quant.fake_quant import AMAX, HISTORY, SCALE
from meshwright_quant.fp8.recipes import DelayedScaling
from meshwright_quant.fp8.state import update_fp8_state

_models: WeakSet[nn.Module] = WeakSet()


def follow_optimizers(model: nn.Module) -> None:
    _follow(model)
    model.register_forward_pre_hook(_follow)  # For copies of the model.


def _follow(model: nn.Module, *unused: Any) -> None:
    if not torch.compiler.is_compiling():
        _hook_optimizers()
        _models.add(model)


@cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Any, *unused: Any) -> None:
    stepped = [id(parameter) for group in optimizer.param_groups for parameter in group["params"]]
    places = {parameter: place for place, parameter in enumerate(stepped)}
    firsts = {model: next((places[id(p)] for p in model.parameters() if id(p) in places), -1) for model in _models}
    for model in sorted(firsts, key=firsts.__getitem__):  # In one order in all processes.
        if firsts[model] >= 0:
            update_fp8_state(model)


@torch.no_grad()
def update(recipe: DelayedScaling, layers: list[nn.Module]) -> None:
    """All layers at once, with one collective."""
    buffers = [[layer.get_buffer(name) for layer in layers] for name in (SCALE, HISTORY, AMAX)]
    scale, history, amax = (torch.stack([x.to(own[0].device) for x in own]).float() for own in buffers)
    amax = amax if active.run is None else active.run.all_reduce_max(amax)
    for own, values in zip(buffers, (*recipe.updated(scale, history, amax), torch.zeros_like(amax)), strict=True):
        for buffer, value in zip(own, values, strict=True):
            buffer.copy_(value)
