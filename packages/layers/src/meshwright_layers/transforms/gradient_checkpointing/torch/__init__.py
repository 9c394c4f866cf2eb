"""Gradient checkpointing in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshwright import trees
from meshwright.arrays.torch import is_transformed
from meshwright.modules import blocks
from meshwright.modules.torch import wrap_forward
from meshwright.runtime.torch import tensors_in
from meshwright_layers.transforms.gradient_checkpointing.torch.rewinding import BlockState
from meshwright_layers.transforms.gradient_checkpointing.torch.selective import selective_contexts


def has_native_checkpointing(model: nn.Module) -> bool:
    """A transformers model has its own switch, which also keeps its cache from being filled twice."""
    return getattr(model, "supports_gradient_checkpointing", False) is True


def enable_native_checkpointing(model: Any, policy: str) -> None:
    model.activation_checkpointing_enable(activation_checkpointing_kwargs=_checkpoint_options(policy))
    model.disable_input_require_grads()  # Only the reentrant kind needs that hook.
    if policy == "offload":
        for path in blocks(model):
            if getattr(block := model.get_submodule(path), "gradient_checkpointing", False):
                wrap_forward(block, _saving_on_host)


def checkpoint_block(block: nn.Module, policy: str) -> None:
    wrap_forward(block, partial(_checkpointed_forward, _checkpoint_options(policy), {}))
    if policy == "offload":
        wrap_forward(block, _saving_on_host)


def _saving_on_host(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Outside its checkpoint, a block saves only its inputs."""
    device = next((x.device for x in tensors_in((args, kwargs))), torch.device("cpu"))
    if device.type == "cpu":
        return forward(*args, **kwargs)
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type=device.type):
        return forward(*args, **kwargs)


def _checkpoint_options(policy: str) -> dict[str, Any]:
    options: dict[str, Any] = {"use_reentrant": False}
    if policy.startswith("dots"):
        options["context_fn"] = partial(selective_contexts, policy)
    return options


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _checkpointed_forward(
    options: dict[str, Any],
    overwrites: dict[tuple[bool, str], bool],
    block: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`overwrites` learns, by training mode and path, which inputs the block changes in place. Those need a copy."""
    if not torch.is_grad_enabled() or is_transformed():
        return forward(*args, **kwargs)
    inputs = trees.flatten((args, kwargs))
    tensors = {path: x for path, x in inputs.items() if isinstance(x, Tensor) and not x.is_inference()}
    versions = {path: x._version for path, x in tensors.items()}
    paths_to_clone = {path for path in tensors if overwrites.get((block.training, path), True)}
    # `run` lives until the backward pass, so it must not hold the tensors: only `checkpoint` saves those.
    tensor_paths = list(tensors)
    without_tensors = trees.unflatten((args, kwargs), inputs | dict.fromkeys(tensors))
    first_pass = [partial(forward, *args, **kwargs)]
    state = BlockState(block)

    def run(*saved: Tensor) -> Any:
        if first_pass:
            return first_pass.pop()()
        restored = _with_clones(dict(zip(tensor_paths, saved, strict=True)), paths_to_clone)
        restored_args, restored_kwargs = trees.map_with_path(restored.get, without_tensors)
        with state.rewound():
            return forward(*restored_args, **restored_kwargs)

    result = checkpoint(run, *_with_clones(tensors, paths_to_clone).values(), **options)
    state.forget_large_constants()
    for path, x in tensors.items():
        key = block.training, path
        overwrites[key] = overwrites.get(key, False) or x._version != versions[path]
    return result


def _with_clones(tensors: dict[str, Tensor], paths: set[str]) -> dict[str, Tensor]:
    return {path: x.clone() if path in paths else x for path, x in tensors.items()}
