"""Chunks in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def checkpointed(function: Callable[..., Tensor], *arrays: Any) -> Any:
    if not torch.is_grad_enabled():
        return function(*arrays)
    return checkpoint(function, *arrays, use_reentrant=False)


def by_slices(function: Callable[..., Tensor], size: int, *arrays: Any) -> Tensor:
    starts = range(0, arrays[0].shape[1], size)
    split = [[None] * len(starts) if x is None else x.split(size, 1) for x in arrays]
    outputs = [checkpointed(partial(function, start), *slices) for start, *slices in zip(starts, *split, strict=True)]
    return torch.cat(outputs, 1)


def by_tokens(function: Callable[..., Tensor], size: int, module: Any, *arrays: Tensor) -> Tensor:
    split = [x.split(size, -2) for x in arrays]
    outputs = [checkpointed(partial(function, module), *chunk) for chunk in zip(*split, strict=True)]
    return torch.cat(outputs, -2)
