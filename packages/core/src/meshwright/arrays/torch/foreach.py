"""An accelerator takes longer to launch the work on a small tensor than to do it, so an optimizer joins them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

__all__ = ["Arrays", "is_small", "update_together"]

_SMALL = 2**18
_MOST_JOINED = 64
#: A parameter, its gradient and its state.
Arrays = tuple[Tensor, ...]


def is_small(x: Tensor) -> bool:
    """A CPU gains nothing from joining, and a compiler does it by itself."""
    return not (x.is_cpu or torch.compiler.is_compiling()) and x.numel() <= _SMALL


def update_together(
    update: Callable[..., None], tensors: Iterable[tuple[Hashable, Arrays]], *, stacks: bool = False
) -> None:
    """Call `update(kind, weight, gradient, *state)` on a few flat tensors that hold all of these.

    Args:
        update: changes the weight and the state in place, and treats each element by itself.
        tensors: each with its kind, such as its count of steps. Only those of one kind are joined.
        stacks: join those of one shape along a new first axis, for an update that treats each tensor by itself.
    """
    alike: dict[tuple[Any, ...], list[Arrays]] = defaultdict(list)
    for kind, arrays in tensors:
        alike[kind, arrays[0].device, *((x.dtype, stacks and x.shape) for x in arrays)].append(arrays)
    join = torch.stack if stacks else _flattened
    for (kind, *_), members in alike.items():
        for start in range(0, len(members), _MOST_JOINED):
            weights, gradients, *states = zip(*members[start : start + _MOST_JOINED], strict=True)
            weight, gradient, *state = (join(own) for own in (weights, gradients, *states))
            update(kind, weight, gradient, *state)
            for own, joined in zip((weights, *states), (weight, *state), strict=True):
                parts = joined.flatten().split([x.numel() for x in own])
                torch._foreach_copy_(own, [part.view(x.shape) for part, x in zip(parts, own, strict=True)])


def _flattened(tensors: Arrays) -> Tensor:
    return torch.cat([x.flatten() for x in tensors])
