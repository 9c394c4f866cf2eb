"""Gradient checkpointing: blocks keep only what `model.remat` names, and recompute the rest in the backward pass."""

import logging
from collections.abc import Callable
from typing import Protocol

from meshwright import UsageError
from meshwright.modules import Module, backend_of, blocks, submodule
from meshwright.preparation import Preparation

__all__ = ["recompute_from_now"]

_log = logging.getLogger("meshwright.layers")
_KEPT_BY_POLICY = {
    "dots": "its input, and the results of its linear layers and of attention",
    "dots_no_batch": "its input, and the results of its linear layers",
    "full": "its input",
    "offload": "its input, in the host's memory",
}


class Backend(Protocol):
    """How a framework checkpoints: by a model's own switch, or block by block."""

    def has_native_checkpointing(self, model: Module, /) -> bool: ...
    def enable_native_checkpointing(self, model: Module, policy: str, /) -> None: ...
    def checkpoint_block(self, block: Module, policy: str, /) -> None: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def recompute_from_now(model: Module) -> bool:
    """Turn on gradient checkpointing in a model that is prepared already, as `model.remat = "full"` would have.

    Args:
        model: A torch or NNX module.

    Returns:
        False if it has no blocks to checkpoint.
    """
    checkpointing = backend(backend_of(model).NAME)
    if checkpointing.has_native_checkpointing(model):
        checkpointing.enable_native_checkpointing(model, "full")
        return True
    block_paths = list(blocks(model))
    for path in block_paths:
        checkpointing.checkpoint_block(submodule(model, path), "full")
    return bool(block_paths)


def _would_save_weights(preparation: Preparation) -> bool:
    """In JAX, each tick of a pipeline would save its casts of the weights, and offloaded layers all that they fetch."""
    offloads = getattr(preparation.plan.section("sharding"), "offloads", False)
    return preparation.backend.NAME == "jax" and (offloads or getattr(preparation.run, "stages", 1) > 1)


def add_gradient_checkpointing(preparation: Preparation) -> Callable[[], None]:
    policy = preparation.plan.model.remat
    if policy == "none" and _would_save_weights(preparation):
        policy = "dots"
    if policy == "none":
        return lambda: None
    if policy == "offload" and preparation.backend.kind_of(preparation.device) == "cpu":
        _log.warning('On a CPU, model.remat = "offload" saves no more than "full": its memory is the host\'s.')
    compiles = getattr(preparation.plan.section("train"), "compile", False)
    if policy != "full" and compiles and preparation.backend.NAME == "torch":
        raise UsageError(
            f'model.remat = "{policy}" cannot see inside the blocks that train.compile compiles in '
            'PyTorch. Use "full" or "none", or remove train.compile.'
        )
    checkpointing = backend(preparation.backend.NAME)
    is_native = checkpointing.has_native_checkpointing(preparation.model)
    block_paths = [] if is_native else list(blocks(preparation.model))
    if not (is_native or block_paths):
        containers = " or ".join(container.__name__ for container in preparation.backend.CONTAINERS)
        raise UsageError(
            f'model.remat = "{policy}" found no blocks to recompute. Keep the model\'s layers in a '
            f'{containers}, or set it to "none".'
        )

    def apply() -> None:
        if is_native:
            checkpointing.enable_native_checkpointing(preparation.model, policy)
            preparation.changed("", f"each block keeps only {_KEPT_BY_POLICY[policy]}")
        for path in block_paths:
            checkpointing.checkpoint_block(submodule(preparation.model, path), policy)
            preparation.changed(path, f"keeps only {_KEPT_BY_POLICY[policy]}")

    return apply
