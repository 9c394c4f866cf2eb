"""The optimizers in PyTorch."""

from typing import Any

import torch

from meshwright_train.optimizers import AdamW


def adamw(options: AdamW, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr=options.lr, betas=options.betas, eps=options.eps, fused=True)
