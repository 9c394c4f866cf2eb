"""`model.mlp_chunk`: finds the MLPs that treat each token alone, and so can take a chunk of tokens at a time."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import UsageError
from meshwright.arrays.torch import is_transformed
from meshwright.modules import join
from meshwright.modules.torch import fingerprint, has_hooks, wrap_forward
from meshwright.preparation import Preparation
from meshwright_layers.models.torch.proxy import input_count, is_close, proxy_of
from meshwright_layers.nn.chunks import by_tokens
from meshwright_layers.nn.transformer import Part
from meshwright_layers.transforms.swapping.swap import Swap
from meshwright_layers.transforms.swapping.torch import mlp

_MLP_NAME = re.compile(r"mlp|feed_?forward|ffn|moe", re.IGNORECASE)


def find_swaps(preparation: Preparation) -> list[Swap]:
    options = preparation.plan.model
    if options.balance_loss:
        raise UsageError(
            "In PyTorch, model.balance_loss needs each router's choices for whole rows, and model.mlp_chunk cuts "
            "them. Remove one."
        )
    swaps = []
    obstacles = {}  # Modules that are alike are probed once.
    for path, module in _candidates("", preparation.model):
        key = fingerprint(module)
        if key not in obstacles:
            obstacles[key] = _obstacle(module)
        obstacle = obstacles[key]
        if obstacle is None:
            apply = partial(wrap_forward, module, partial(_chunked_forward, options.mlp_chunk))
            swaps.append(Swap(path, "model.mlp_chunk", f"{options.mlp_chunk} tokens at a time", apply))
        else:
            swaps.append(Swap(path, "model.mlp_chunk", obstacle))
    return swaps


def _candidates(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that are called an MLP, or are shaped like a gated one."""
    if isinstance(module, Part):
        return
    names = f"{type(module).__name__} {path.rpartition('.')[2]}"
    is_called_mlp = _MLP_NAME.search(names) and any(module.children())
    if (is_called_mlp and input_count(module) == 1) or mlp.is_candidate(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _candidates(join(path, name), child)


@torch.no_grad()
def _obstacle(module: nn.Module) -> str | None:
    """Why it cannot take a chunk of tokens at a time. None if it can."""
    proxy = proxy_of(module).eval()
    for submodule in proxy.modules():
        config: Any = getattr(submodule, "config", None)
        if hasattr(config, "_experts_implementation_internal"):
            config._experts_implementation_internal = "eager"
    widths = {size for parameter in proxy.parameters() for size in parameter.shape[-2:]}
    for width in sorted(widths):
        with suppress(Exception):  # It is not the input's width.
            x = torch.randn(2, 7, width)
            if _changes_its_state(proxy, x):
                return "its forward keeps something, which would be of one chunk"
            in_chunks = torch.cat([proxy(chunk.contiguous()) for chunk in x.split(3, 1)], 1)
            if is_close(in_chunks, proxy(x), 1e-5):
                return None
            break
    return "in chunks, it gives another result"


def _changes_its_state(proxy: nn.Module, x: Tensor) -> bool:
    before = _state_of(proxy.eval())
    for training in (True, False):
        proxy.train(training)
        proxy(x)
    after = _state_of(proxy)
    if len(before) != len(after):
        return True
    return any(
        old is not new or old_stamp != new_stamp
        for (old, old_stamp), (new, new_stamp) in zip(before, after, strict=True)
    )


def _state_of(proxy: nn.Module) -> list[tuple[Any, int]]:
    """Each attribute and buffer, with a stamp that shows a change in place: a version or a length."""
    values = [*proxy.buffers(), *(value for module in proxy.modules() for value in vars(module).values())]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    versions = [(value, value._version) for value in values if isinstance(value, Tensor)]
    lengths = [(value, len(value) if isinstance(value, list | dict | set) else 0) for value in values]
    return versions + lengths


def _chunked_forward(
    chunk_size: int, module: nn.Module, forward: Callable[..., Any], /, *args: Tensor, **kwargs: Tensor
) -> Any:
    (x,) = (*args, *kwargs.values())
    # A hook inside would see each chunk, and twice.
    if is_transformed() or any(has_hooks(inner) for inner in module.modules() if inner is not module):
        return forward(*args, **kwargs)
    return by_tokens(lambda _, chunk: forward(chunk.contiguous()), chunk_size, module, x)
