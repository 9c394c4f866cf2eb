"""Where PEFT would pass over a wrapper's adapters, even its own.

It puts an adapter's keys through transformers' rules for older checkpoints, and a few of those also match the names
that they made.
"""

from collections.abc import Callable, Iterable
from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

_LORA_A = ".lora_A.weight"


def unloadable_layers(model: Any, layers: Iterable[str]) -> list[str]:
    """Those linear layers that the rules take for bare weights. No key brings an adapter to them."""
    rename = _renaming(model)
    return [layer for layer in layers if rename(layer) == f"{layer}.weight"]


def loadable_names(model: Any, modules: Iterable[str]) -> dict[str, str]:
    """For each module that the rules would nest once more, the shorter name of which they make its own."""
    rename = _renaming(model)
    names = {}
    for module in modules:
        if module.endswith(rename(module)):  # PEFT undoes a rule that only takes off a prefix.
            continue
        parts = module.split(".")
        shorter = (".".join(parts[:index] + parts[index + 1 :]) for index in range(len(parts)))
        names[module] = next((name for name in shorter if rename(name) == module), module)
    return names


def _renaming(model: Any) -> Callable[[str], str]:
    """From the name of an adapter's module to the one under which PEFT looks for it."""
    has_rules = get_checkpoint_conversion_mapping(model.config.model_type) is not None
    rules = get_model_conversion_mapping(model) if has_rules else []
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    return lambda module: rename_source_key(module + _LORA_A, renamings, [])[0].removesuffix(_LORA_A)
