"""Mends `save_pretrained` of a transformers model whose linear layers `prepare` replaces.

Left as it was, it would write tensors that `from_pretrained` does not know, and so reload at random.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from meshwright import Plan, UsageError
from meshwright.modules import Module
from meshwright.preparation import Preparation


def save_as_adapter(preparation: Preparation) -> Callable[[], None]:
    model, plan = preparation.model, preparation.plan
    replaces_layers = plan.lora is not None or plan.section("quant") is not None
    if replaces_layers and hasattr(model, "peft_config"):
        raise UsageError("This model has a PEFT adapter. Prepare its base, or name the adapter's folder as model.name.")

    def apply() -> None:
        if replaces_layers and hasattr(model, "save_pretrained"):
            model.save_pretrained = partial(_save_pretrained, model, plan)

    return apply


def _save_pretrained(model: Module, plan: Plan, save_directory: str | Path, **unused: Any) -> None:
    from meshwright_layers.files.adapter import save_adapter

    if plan.lora is None:
        raise UsageError("A quantized model can be saved only as an adapter. Add [lora] to the plan.")
    if unused.get("push_to_hub"):
        raise UsageError("push_to_hub is not supported for a prepared model. Save it, and upload the folder.")
    Path(save_directory).mkdir(parents=True, exist_ok=True)
    save_adapter(model, plan, Path(save_directory), base=model.name_or_path)
