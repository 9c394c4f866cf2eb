"""On a GPU without bf16, `auto` trains in f16, whose products are several times as fast as f32's."""

import math

from meshwright import Plan
from meshwright.accelerators import accelerator_of
from meshwright.modules import Module
from meshwright.registry import registry
from meshwright_train.finetune.data.rows import Rows
from meshwright_train.finetune.engine.held_out import HeldOut

IN_F16 = "16-mixed"
_ROWS_TRIED = 8


def is_open(plan: Plan) -> bool:
    precision = plan.section("precision")
    if precision is None:
        return "precision" in registry().names("sections")
    return bool(precision.name == "auto" and precision.loss_scale == "auto")


def suits(kind: str, *, has_bf16: bool) -> bool:
    return accelerator_of(kind).has_fast_f16 and not has_bf16


def overflows(model: Module, plan: Plan, rows: Rows) -> bool:
    """On the first rows. Some models that were trained in bf16 have activations beyond f16's range."""
    return not math.isfinite(HeldOut(model, rows, lambda: plan, most_rows=_ROWS_TRIED).evaluate()["loss"])
