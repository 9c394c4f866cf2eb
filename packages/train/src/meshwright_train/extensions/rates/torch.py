"""The rates of a torch optimizer."""

from collections.abc import Callable
from typing import Any

import torch


def has_rate(x: Any) -> bool:
    return isinstance(x, torch.optim.Optimizer)


def change_rate(optimizer: Any, change: Callable[[float], float]) -> Any:
    for group in optimizer.param_groups:
        rate = change(float(group["lr"]))
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], torch.Tensor) else rate
    return optimizer


class Watch:
    def __init__(self, find: Callable[[], Any]) -> None:
        self._has_updated, self.close = False, find().register_step_post_hook(self._note).remove

    def has_updated(self) -> bool:
        """Since it was last asked."""
        found = self._has_updated
        self._has_updated = False
        return found

    def _note(self, optimizer: Any, *unused: Any) -> None:
        # torch's GradScaler calls a fused optimizer even if it must skip.
        self._has_updated |= not (getattr(optimizer, "is_accumulating", False) or getattr(optimizer, "found_inf", None))
