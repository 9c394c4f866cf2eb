"""Chunks in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def recomputed(function: Callable[..., Tensor], *arrays: Any) -> Any:
    return checkpoint(function, *arrays, use_reentrant=False) if torch.is_grad_enabled() else function(*arrays)


def by_runs(function: Callable[..., Tensor], size: int, *arrays: Any) -> Tensor:
    starts = range(0, arrays[0].shape[1], size)
    parts = zip(*([None] * len(starts) if x is None else x.split(size, 1) for x in arrays), strict=True)
    return torch.cat([recomputed(partial(function, start), *own) for start, own in zip(starts, parts, strict=True)], 1)


def by_tokens(function: Callable[..., Tensor], size: int, module: Any, *arrays: Tensor) -> Tensor:
    parts = zip(*(x.split(size, -2) for x in arrays), strict=True)
    return torch.cat([recomputed(partial(function, module), *own) for own in parts], -2)
