"""Completes a plan with the defaults of a loaded model, and with what the model's files were made with."""

from typing import Any

from meshwright import Plan, UsageError
from meshwright.registry import registry
from meshwright_layers.hf.files.record import read_record
from meshwright_layers.hf.quantized.planning import quant_section_for
from meshwright_layers.hf.quantized.reading import QuantizedFiles
from meshwright_layers.hf.save_pretrained import holds_codes
from meshwright_layers.hf.stored_model import StoredModel


def completed_plan(plan: Plan, stored: StoredModel) -> Plan:
    """The plan with its framework, dropout and precision, and with the [lora] and [quant] that the files need."""
    if stored.description.is_random_init and (plan.lora is not None or holds_codes(plan)):
        raise UsageError(
            "A model that starts from a config has no weights that [lora] or [quant] could freeze. Remove "
            "those sections, or set quant.train = true."
        )
    settings: dict[str, Any] = {"framework": stored.framework, "model.dropout": plan.model.dropout or 0.0}
    if "precision" in registry().names("sections") and plan.precision is None:
        settings["precision"] = {}
    settings |= _lora_settings(plan, stored)
    settings |= _quant_settings(plan, stored)
    return plan.replace(settings)


def _lora_settings(plan: Plan, stored: StoredModel) -> dict[str, Any]:
    if stored.adapter is not None:
        stored.adapter.check_names(stored.blueprint.model)
        return {"lora": stored.adapter.lora_section(plan.lora)}
    if plan.lora is not None and stored.description.new_ids:
        # The embeddings and the head train in full, or the new tokens could not be learnt.
        modules = (*plan.lora.train_modules, *stored.blueprint.by_token.values())
        return {"lora.train_modules": tuple(dict.fromkeys(modules))}
    return {}


def _quant_settings(plan: Plan, stored: StoredModel) -> dict[str, Any]:
    requested = plan.section("quant")
    recorded = _recorded_quant(stored)
    if stored.is_quantized:
        assert isinstance(stored.files, QuantizedFiles)
        if requested is None and stored.adapter is not None and recorded:
            requested = Plan(quant=recorded).quant
        return {"quant": quant_section_for(stored.files, stored.blueprint, requested)}
    if recorded and requested is None:
        return {"quant": recorded}
    return {}


def _recorded_quant(stored: StoredModel) -> dict[str, Any] | None:
    """The [quant] that meshwright.json has: the adapter's, or else the model's."""
    if stored.adapter is not None:
        return stored.adapter.quant
    if stored.base is None or stored.description.is_random_init:
        return None
    return read_record(stored.base).get("quant")
