"""The load-balancing loss of a transformers model, from its routers' logits."""

from typing import Any

import torch
from torch import Tensor

from meshwright.experts import balance_loss, routing_totals
from meshwright.modules.keys import Key
from meshwright.runtime.run import active

#: The weight of the balance loss, on a model that has one.
BALANCE_WEIGHT = Key[float]("balance")


def has_router(model: Any) -> bool:
    return hasattr(model, "router_aux_loss_coef") and hasattr(model, "num_experts_per_tok")


def set_balance_weight(model: Any, weight: float) -> None:
    model.router_aux_loss_coef = weight
    BALANCE_WEIGHT.set(model, weight)


def weighted_balance_loss(model: Any, router_logits: tuple[Tensor, ...], is_counted: Tensor) -> Any:
    """The balance loss of a micro-batch's counted tokens on all devices, times its weight."""
    by_layer = [logits.view(*is_counted.shape, -1) for logits in router_logits]
    probabilities = torch.stack(by_layer).float().softmax(-1)
    chosen_experts = probabilities.topk(model.num_experts_per_tok).indices
    totals = routing_totals(probabilities, chosen_experts, is_counted.expand(chosen_experts.shape[:-1]))
    if active.run is not None:
        totals = active.run.all_reduce_sum(totals)
    return BALANCE_WEIGHT.of(model) * balance_loss(totals)
