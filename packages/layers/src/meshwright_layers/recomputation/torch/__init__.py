"""Recomputation in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from meshwright.arrays.torch import is_transformed
from meshwright.modules.torch import wrap_forward
from meshwright_layers.recomputation.torch.products import contexts
from meshwright_layers.recomputation.torch.rewinding import BlockState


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
    overwrites: dict[tuple[bool, int], bool],
    block: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`overwrites` learns, by mode and position, which inputs the block changes in place. Only those need a copy."""
    if not torch.is_grad_enabled() or is_transformed():
        return forward(*args, **kwargs)
    inputs, structure = _pytree.tree_flatten((args, kwargs))
    versions = {place: x._version for place, x in enumerate(inputs) if isinstance(x, Tensor) and not x.is_inference()}
    copied = {place for place in versions if overwrites.get((block.training, place), True)}
    state = BlockState(block)
    first = [partial(forward, *args, **kwargs)]

    def run(*kept: Any) -> Any:
        if first:
            return first.pop()()
        own_args, own_kwargs = _pytree.tree_unflatten(_with_copies(kept, copied), structure)
        with state.rewound():
            return forward(*own_args, **own_kwargs)

    result = checkpoint(run, *_with_copies(inputs, copied), **options)
    state.forget_large_constants()
    for place, version in versions.items():
        key = block.training, place
        overwrites[key] = overwrites.get(key, False) or inputs[place]._version != version
    return result


def _with_copies(values: Any, places: set[int]) -> list[Any]:
    return [value.clone() if place in places else value for place, value in enumerate(values)]
