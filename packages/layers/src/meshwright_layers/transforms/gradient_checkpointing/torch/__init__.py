"""Recomputation in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from meshwright import trees
from meshwright.arrays.torch import is_transformed
from meshwright.modules.torch import wrap_forward
from meshwright_layers.transforms.gradient_checkpointing.torch.products import contexts
from meshwright_layers.transforms.gradient_checkpointing.torch.rewinding import BlockState


def recomputes_itself(model: nn.Module) -> bool:
    """A transformers model has its own switch, which also keeps its cache from being filled twice."""
    return getattr(model, "supports_gradient_checkpointing", False) is True


def switch_on(model: Any, policy: str) -> None:
    model.activation_checkpointing_enable(activation_checkpointing_kwargs=_options(policy))
    model.disable_input_require_grads()  # Only the reentrant kind needs that hook.


def recompute_block(block: nn.Module, policy: str) -> None:
    wrap_forward(block, partial(_forward, _options(policy), {}))


def _options(policy: str) -> dict[str, Any]:
    return {"use_reentrant": False} | ({} if policy == "full" else {"context_fn": partial(contexts, policy)})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(
    options: dict[str, Any],
    overwrites: dict[tuple[bool, str], bool],
    block: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`overwrites` learns, by mode and path, which inputs the block changes in place. Only those need a copy."""
    if not torch.is_grad_enabled() or is_transformed():
        return forward(*args, **kwargs)
    inputs = trees.flatten((args, kwargs))
    tensors = {path: x for path, x in inputs.items() if isinstance(x, Tensor) and not x.is_inference()}
    versions = {path: x._version for path, x in tensors.items()}
    copied = {path for path in tensors if overwrites.get((block.training, path), True)}
    outline = trees.unflatten((args, kwargs), inputs | dict.fromkeys(tensors))
    state = BlockState(block)
    first = [partial(forward, *args, **kwargs)]

    def run(*kept: Tensor) -> Any:
        if first:
            return first.pop()()
        again = _with_copies(dict(zip(versions, kept, strict=True)), copied)
        own_args, own_kwargs = trees.map_with_path(again.get, outline)
        with state.rewound():
            return forward(*own_args, **own_kwargs)

    result = checkpoint(run, *_with_copies(tensors, copied).values(), **options)
    state.forget_large_constants()
    for path, x in tensors.items():
        key = block.training, path
        overwrites[key] = overwrites.get(key, False) or x._version != versions[path]
    return result


def _with_copies(tensors: dict[str, Tensor], paths: set[str]) -> dict[str, Tensor]:
    return {path: x.clone() if path in paths else x for path, x in tensors.items()}
