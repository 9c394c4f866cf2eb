"""Recomputation in PyTorch."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from meshwright.arrays.torch import selecting
from meshwright.modules.torch import wrap_forward

_OF_WEIGHTS = r"aten::(mm|addmm|_int_mm|_scaled_mm|_grouped_mm)|meshwright::\w*matmul"
_KEPT = {
    "dots_no_batch": re.compile(_OF_WEIGHTS),
    "dots": re.compile(rf"{_OF_WEIGHTS}|aten::(bmm|baddbmm|_scaled_dot_product\w*)|meshwright::\w*attention"),
}


def recomputes_itself(model: nn.Module) -> bool:
    """A transformers model has its own switch, which also keeps its cache from being filled twice."""
    return getattr(model, "supports_gradient_checkpointing", False) is True


def switch_on(model: Any, policy: str) -> None:
    model.activation_checkpointing_enable(activation_checkpointing_kwargs=_options(policy))
    model.disable_input_require_grads()  # Only the reentrant kind needs that hook.


def recompute_block(block: nn.Module, policy: str) -> None:
    wrap_forward(block, partial(_forward, _options(policy)))


def _options(policy: str) -> dict[str, Any]:
    return {"use_reentrant": False} | ({} if policy == "full" else {"context_fn": partial(_contexts, policy)})


def _contexts(policy: str) -> tuple[Any, ...]:
    def decide(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        return CheckpointPolicy.MUST_SAVE if _KEPT[policy].fullmatch(op.name()) else CheckpointPolicy.PREFER_RECOMPUTE

    return tuple(map(_with_whole_kernels, create_selective_checkpoint_contexts(decide)))


@contextmanager
def _with_whole_kernels(mode: Any) -> Iterator[None]:
    was_on, selecting.is_on = selecting.is_on, True
    try:
        with mode:
            yield
    finally:
        selecting.is_on = was_on


def _forward(
    options: dict[str, Any], block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    first = [forward]

    def run(*inputs: Any) -> Any:
        return (first.pop() if first else partial(_again, block, forward))(*inputs, **kwargs)

    return checkpoint(run, *args, **options)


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
