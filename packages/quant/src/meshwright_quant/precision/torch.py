"""Sets a torch module's compute dtype."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from meshwright.modules.torch import assign, wrap_forward


def compute_in(model: nn.Module, dtype: str) -> None:
    # Buffers, such as rotary frequencies, are widened and never narrowed.
    for path, buffer in model.named_buffers():
        if buffer.dtype in (torch.float16, torch.bfloat16):
            assign(model, path, buffer.float())
    wrap_forward(model, partial(_forward, getattr(torch, dtype)))


def _forward(dtype: torch.dtype, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    device = next((parameter.device.type for parameter in model.parameters()), "cpu")
    if device == "meta":
        return forward(*args, **kwargs)
    with torch.autocast(device, enabled=False) if dtype == torch.float32 else torch.autocast(device, dtype):
        return forward(*args, **kwargs)
