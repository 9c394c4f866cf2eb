"""`model.balance_loss`: the auxiliary load-balancing loss of a mixture of experts, which evens out their tokens."""

from collections.abc import Callable
from typing import Protocol

from meshwright import UsageError
from meshwright.modules import Module
from meshwright.preparation import Preparation


class Backend(Protocol):
    """How a framework's model gets the balance loss."""

    def has_router(self, model: Module, /) -> bool: ...
    def set_balance_weight(self, model: Module, weight: float, /) -> None: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def add_balance_loss(preparation: Preparation) -> Callable[[], None]:
    weight = preparation.plan.model.balance_loss
    if not weight:
        return lambda: None
    balance_backend = backend(preparation.backend.NAME)
    if not balance_backend.has_router(preparation.model):
        raise UsageError(
            f"model.balance_loss = {weight} would do nothing, as this model has no router. Remove the key."
        )

    def apply() -> None:
        balance_backend.set_balance_weight(preparation.model, weight)
        preparation.changed("", f"the experts' balance loss, times {weight:g}")

    return apply
