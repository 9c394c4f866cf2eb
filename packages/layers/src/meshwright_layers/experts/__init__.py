"""Mixtures of experts in `prepare`: their weights become linear layers, and their balance loss is set."""

from collections.abc import Callable

from meshwright import UsageError
from meshwright.preparation import Preparation


def prepare_experts(preparation: Preparation) -> Callable[[], None]:
    plan, model, half = preparation.plan, preparation.model, preparation.half(__name__)
    weight, run = plan.model.balance_loss, preparation.run
    if weight and not half.can_balance(model):
        raise UsageError(
            f"model.balance_loss = {weight} would do nothing, as this model has no router. Remove the key."
        )
    # Now, since the later stages check the plan against the linear layers. The model computes what it did.
    if plan.lora is not None or plan.section("quant") is not None or (run is not None and run.mesh is not None):
        for path in half.unfuse(model):
            preparation.changed(path, "gate, up and down as stacks of linear layers")

    def apply() -> None:
        if weight:
            half.set_balance(model, weight)
            preparation.changed("", f"the experts' balance loss, times {weight:g}")

    return apply
