"""Recomputation in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from meshwright.modules.torch import wrap_forward


def recomputes_itself(model: nn.Module) -> bool:
    """A transformers model has its own switch, which also keeps its cache from being filled twice."""
    return getattr(model, "supports_gradient_checkpointing", False) is True


def switch_on(model: Any) -> None:
    model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})


def recompute_block(block: nn.Module) -> None:
    wrap_forward(block, _forward)


def _forward(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    first = [forward]

    def run(*inputs: Any) -> Any:
        return (first.pop() if first else partial(_again, block, forward))(*inputs, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)


def _again(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Recompute without counting the batch twice in a batch norm's running statistics."""
    norms = [module for module in block.modules() if getattr(module, "track_running_stats", False)]
    statistics = [(module, dict(module.named_buffers(recurse=False))) for module in norms]
    for module, buffers in statistics:
        for name, buffer in buffers.items():
            setattr(module, name, buffer.clone())
    try:
        return forward(*args, **kwargs)
    finally:
        for module, buffers in statistics:
            for name, buffer in buffers.items():
                setattr(module, name, buffer)
