"""Batched optimizer updates, since an accelerator takes longer to launch the work on a small tensor than to do it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

__all__ = ["Arrays", "is_small", "update_together"]

_SMALL_ELEMENTS = 2**18
_MAX_BATCH = 64
#: A parameter, its gradient and its optimizer state.
Arrays = tuple[Tensor, ...]


def is_small(x: Tensor) -> bool:
    """Whether a tensor is worth batching with others. A CPU gains nothing, and a compiler batches by itself.

    Args:
        x: A parameter, or a chunk of one.
    """
    return not (x.is_cpu or torch.compiler.is_compiling()) and x.numel() <= _SMALL_ELEMENTS


def update_together(
    update: Callable[..., None], tensors: Iterable[tuple[Hashable, Arrays]], *, stacks: bool = False
) -> None:
    """Update many small parameters in a few launches, by concatenating them and copying the results back.

    Args:
        update: Called as `update(kind, weight, gradient, *state)`. It changes the weight and the state in place, and
            treats each element by itself.
        tensors: Each parameter's kind, such as its count of steps, and its arrays. Only those of one kind are
            batched.
        stacks: Stack those of one shape along a new first axis, for an update that treats each tensor by itself.
    """
    groups: dict[tuple[Any, ...], list[Arrays]] = defaultdict(list)
    for kind, arrays in tensors:
        layouts = [(x.dtype, x.shape if stacks else None) for x in arrays]
        groups[kind, arrays[0].device, *layouts].append(arrays)
    combine = torch.stack if stacks else _concat_flat
    for (kind, *_), members in groups.items():
        for start in range(0, len(members), _MAX_BATCH):
            weights, gradients, *states = zip(*members[start : start + _MAX_BATCH], strict=True)
            weight, gradient, *state = map(combine, (weights, gradients, *states))
            update(kind, weight, gradient, *state)
            for originals, combined in zip((weights, *states), (weight, *state), strict=True):
                _copy_back(combined, originals)


def _copy_back(combined: Tensor, originals: Arrays) -> None:
    parts = combined.flatten().split([x.numel() for x in originals])
    torch._foreach_copy_(originals, [part.view(x.shape) for part, x in zip(parts, originals, strict=True)])


def _concat_flat(tensors: Arrays) -> Tensor:
    return torch.cat([x.flatten() for x in tensors])
