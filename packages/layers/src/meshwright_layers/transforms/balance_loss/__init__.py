"""`model.balance_loss`: the weight of the loss that spreads tokens evenly over experts."""

from collections.abc import Callable

from meshwright import UsageError
from meshwright.preparation import Preparation


def add_balance_loss(preparation: Preparation) -> Callable[[], None]:
    if not (weight := preparation.plan.model.balance_loss):
        return lambda: None
    half = preparation.half(__name__)
    if not half.can_balance(preparation.model):
        raise UsageError(
            f"model.balance_loss = {weight} would do nothing, as this model has no router. Remove the key."
        )

    def apply() -> None:
        half.set_balance(preparation.model, weight)
        preparation.changed("", f"the experts' balance loss, times {weight:g}")

    return apply
