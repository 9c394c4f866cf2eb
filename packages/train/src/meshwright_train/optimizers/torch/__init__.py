"""The optimizers in PyTorch."""

from typing import Any

import torch

from meshwright.adam import AdamOptions
from meshwright.adam.torch import ElementwiseAdamW


def adamw(options: AdamOptions, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """torch's fused AdamW, or for 16-bit weights one that keeps its state in f32."""
    if any(parameter.itemsize < 4 for group in groups for parameter in group["params"]):
        return ElementwiseAdamW(groups, lr=options.lr, betas=options.betas, eps=options.eps)
    # Each group states its decay. One that is added later must not get torch's default of 0.01.
    return torch.optim.AdamW(groups, lr=options.lr, betas=options.betas, eps=options.eps, weight_decay=0, fused=True)


def state_dtype(parameter: torch.Tensor) -> torch.dtype:
    """That of the optimizer's state for a parameter: at least f32."""
    return torch.promote_types(parameter.dtype, torch.float32)
