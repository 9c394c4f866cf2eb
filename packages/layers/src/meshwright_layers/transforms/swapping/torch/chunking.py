"""Finds the MLPs that treat each token alone, and so can take a few at a time."""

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
from meshwright_layers.models.torch.proxy import is_close, takes_one_input, twin_of
from meshwright_layers.nn.chunks import by_tokens
from meshwright_layers.nn.transformer import Part
from meshwright_layers.transforms.swapping import Swap
from meshwright_layers.transforms.swapping.torch import mlp

_NAMED = re.compile(r"mlp|feed_?forward|ffn|moe", re.IGNORECASE)


def find_swaps(preparation: Preparation) -> list[Swap]:
    options = preparation.plan.model
    swaps = []
    probed = {}
    if options.balance_loss:
        raise UsageError(
            "In PyTorch, model.balance_loss needs each router's choices for whole rows, and model.mlp_chunk cuts "
            "them. Remove one."
        )
    for path, module in _candidates("", preparation.model):
        if (key := fingerprint(module)) not in probed:
            probed[key] = _obstacle(module)
        if (obstacle := probed[key]) is None:
            apply = partial(wrap_forward, module, partial(_forward, options.mlp_chunk))
            swaps.append(Swap(path, "model.mlp_chunk", f"{options.mlp_chunk} tokens at a time", apply))
        else:
            swaps.append(Swap(path, "model.mlp_chunk", obstacle))
    return swaps


def _candidates(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that are called an MLP, or are shaped like a gated one."""
    if isinstance(module, Part):
        return
    is_named = _NAMED.search(f"{type(module).__name__} {path.rpartition('.')[2]}") and any(module.children())
    if (is_named and takes_one_input(module)) or mlp.is_candidate(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _candidates(join(path, name), child)


@torch.no_grad()
def _obstacle(module: nn.Module) -> str | None:
    """Why it cannot take a few tokens at a time, if it cannot."""
    twin = twin_of(module).eval()
    for part in twin.modules():
        if hasattr(config := getattr(part, "config", None), "_experts_implementation_internal"):
            config._experts_implementation_internal = "eager"  # type: ignore[union-attr]
    for width in sorted({size for parameter in twin.parameters() for size in parameter.shape[-2:]}):
        with suppress(Exception):  # It is not the input's width.
            x = torch.randn(2, 7, width)
            if _changes_itself(twin, x):
                return "its forward keeps something, which would be of one chunk"
            if is_close(torch.cat([twin(part.contiguous()) for part in x.split(3, 1)], 1), twin(x), 1e-5):
                return None
            break
    return "in chunks, it gives another result"


def _changes_itself(twin: nn.Module, x: Tensor) -> bool:
    before = _contents(twin.eval())
    for training in (True, False):
        twin.train(training)(x)
    after = _contents(twin)
    return len(before) != len(after) or any(a is not b or m != n for (a, m), (b, n) in zip(before, after, strict=True))


def _contents(twin: nn.Module) -> list[tuple[Any, int]]:
    """Each attribute and buffer, with what shows a change in place."""
    values = [*twin.buffers(), *(value for part in twin.modules() for value in vars(part).values())]
    values += [item for value in values if isinstance(value, dict) for item in value.values()]
    tensors = [(value, value._version) for value in values if isinstance(value, Tensor)]
    return tensors + [(value, len(value) if isinstance(value, list | dict | set) else 0) for value in values]


def _forward(size: int, module: nn.Module, forward: Callable[..., Any], /, *args: Tensor, **kwargs: Tensor) -> Any:
    (x,) = (*args, *kwargs.values())
    # A hook inside would see each chunk, and twice.
    if is_transformed() or any(has_hooks(part) for part in module.modules() if part is not module):
        return forward(*args, **kwargs)
    return by_tokens(lambda _, part: forward(part.contiguous()), size, module, x)
