"""The balance loss of a transformers model, from its routers' logits."""

from typing import Any

import torch
from torch import Tensor

from meshwright.experts import balance_loss, routing_totals
from meshwright.runtime.run import active


def can_balance(model: Any) -> bool:
    return hasattr(model, "router_aux_loss_coef") and hasattr(model, "num_experts_per_tok")


def set_balance(model: Any, weight: float) -> None:
    model.router_aux_loss_coef = model.meshwright_balance = weight


def balance_term(model: Any, router_logits: tuple[Tensor, ...], counted: Tensor) -> Any:
    """The weighted balance loss of a micro-batch's counted tokens, on all devices."""
    probabilities = torch.stack([logits.view(*counted.shape, -1) for logits in router_logits]).float().softmax(-1)
    chosen = probabilities.topk(model.num_experts_per_tok).indices
    totals = routing_totals(probabilities, chosen, counted.expand(chosen.shape[:-1]))
    return model.meshwright_balance * balance_loss(totals if active.run is None else active.run.all_reduce_sum(totals))
