"""Completes a plan with the defaults of a loaded model, and with what the model's files were made with."""

import logging
from collections.abc import Collection
from typing import Any

from meshwright import Plan, UsageError
from meshwright.errors import listing
from meshwright.registry import registry
from meshwright_layers.hf.files.record import read_record
from meshwright_layers.hf.lora_settings import lora_settings
from meshwright_layers.hf.quantized.keeping import has_same_codes
from meshwright_layers.hf.quantized.planning import quant_section_for, relate_to_model
from meshwright_layers.hf.quantized.reading import QuantizedFiles
from meshwright_layers.hf.save_pretrained import holds_codes
from meshwright_layers.hf.stored_model import StoredModel

_log = logging.getLogger("meshwright.layers")
_KEYS_THAT_NAME_MODULES = ("lora", "targets"), ("lora", "train_modules"), ("quant", "targets"), ("quant", "ignore")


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
    settings |= lora_settings(plan, stored)
    settings |= _quant_settings(plan, stored)
    return plan.replace(settings)


def _quant_settings(plan: Plan, stored: StoredModel) -> dict[str, Any]:
    requested = plan.section("quant")
    recorded = _recorded_quant(stored)
    if stored.is_quantized:
        return {"quant": _quant_for_stored(plan, stored, recorded)}
    if recorded and requested is None:
        return {"quant": recorded}
    return {}


def _quant_for_stored(plan: Plan, stored: StoredModel, recorded: dict[str, Any] | None) -> Any:
    """The [quant] of a model that is stored quantized."""
    files = stored.files
    assert isinstance(files, QuantizedFiles)
    requested = plan.section("quant")
    may_round = files.is_published
    if stored.adapter is not None and recorded:
        as_trained = Plan(quant=recorded).quant
        requested = requested or as_trained
        may_round = may_round or has_same_codes(requested, as_trained)
    if plan.model.dequantize:
        relate_to_model(files, stored.blueprint)
        return requested
    return quant_section_for(files, stored.blueprint, requested, may_round=may_round)


def _recorded_quant(stored: StoredModel) -> dict[str, Any] | None:
    """The [quant] that meshwright.json has: the adapter's, or else the model's."""
    if stored.adapter is not None:
        section = stored.adapter.quant
    elif stored.base is None or stored.description.is_random_init:
        return None
    else:
        section = read_record(stored.base).get("quant")
    # A record that lacks the key is from before fused experts could be quantized.
    return {"fused_experts": False} | section if section else None


def without_modules(plan: Plan, gone: Collection[str]) -> Plan:
    """The plan for a model that has lost these children, as a scorer has the language model's head."""
    settings = {}
    for section, key in _KEYS_THAT_NAME_MODULES:
        patterns = getattr(plan.section(section), key, None) or ()
        kept = [pattern for pattern in patterns if pattern.partition(".")[0] not in gone]
        # With no targets, all layers would be chosen. So those stay, and are refused for matching nothing.
        if len(kept) < len(patterns) and (kept or key != "targets"):
            _log.info("%s.%s no longer names %s, which a scorer does not have.", section, key, listing(sorted(gone)))
            settings[f"{section}.{key}"] = kept
    return plan.replace(settings)
