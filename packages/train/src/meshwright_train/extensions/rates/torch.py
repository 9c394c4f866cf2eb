"""Sets the learning rates of a torch optimizer."""

from collections.abc import Callable
from typing import Any

import torch


def has_rate(optimizer: Any) -> bool:
    return isinstance(optimizer, torch.optim.Optimizer)


def change_rate(optimizer: Any, change: Callable[[float], float]) -> Any:
    for group in optimizer.param_groups:
        rate = change(float(group["lr"]))
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
    return optimizer


class UpdateWatcher:
    """Hooks into the optimizer's step."""

    def __init__(self, get_optimizer: Callable[[], Any]) -> None:
        self._has_updated = False
        self._hook = get_optimizer().register_step_post_hook(self._after_step)

    def has_updated(self) -> bool:
        has_updated = self._has_updated
        self._has_updated = False
        return has_updated

    def close(self) -> None:
        self._hook.remove()

    def _after_step(self, optimizer: Any, *unused: Any) -> None:
        if getattr(optimizer, "is_accumulating", False):
            return
        if getattr(optimizer, "found_inf", None):  # torch's GradScaler calls a fused optimizer even if it must skip.
            return
        self._has_updated = True
