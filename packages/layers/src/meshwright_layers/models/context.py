"""A model's context, and the changes to its config by which a plan lengthens it."""

import math
from typing import Any

from meshwright import UsageError
from meshwright_layers.nn.rotary import KEYS, Rotary
from meshwright_layers.options import RotaryOptions

_TRAINED = "original_max_position_embeddings"


def context_of(config: Any) -> int | None:
    """The most tokens that a transformers config allows, if it says."""
    context = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if not isinstance(context, int) or context < 2:
        return None
    if rope.get("rope_type") == "dynamic":
        return round(context * float(rope["factor"]))
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Model cards tell users to change only the factor.
        return max(context, round(rope["factor"] * rope.get(_TRAINED, context)))
    return context


def fixed_rotary_length(config: Any) -> float:
    """The length up to which a document's rotary frequencies do not depend on it."""
    kind = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return Rotary.of_config(config).trained if kind in ("dynamic", "longrope") else math.inf


def lengthened(config: Any, options: RotaryOptions | None, context: int | None, *, in_old_keys: bool) -> dict[str, Any]:
    """The keys of config.json that change. Applied to their own result, the same options change nothing more."""
    former = context_of(config)
    rope = dict(getattr(config, "rope_parameters", None) or {})
    if options is None and context in (None, former):
        return {}
    if not rope or former is None:
        setting = "[rotary]" if options is not None else "model.context"
        raise UsageError(f"{setting} needs a model with rotary positions, and this one has none. Remove it.")
    if context is not None and context < former:
        raise UsageError(f"model.context = {context} is less than this model's {former}. Remove the key.")
    if options is None:
        return {} if rope.get("rope_type") == "dynamic" else {"max_position_embeddings": context}
    if "rope_type" not in rope:
        raise UsageError(
            f"This model has a rotary embedding for each kind of layer ({', '.join(rope)}), so [rotary] cannot say "
            "which to change. Set model.config.rope_parameters instead."
        )
    given = options.model_dump(mode="json", exclude_none=True)
    was = rope["rope_type"]
    kind = given.pop("name", was)
    trained = rope.get(_TRAINED, config.max_position_embeddings)
    trained = round(trained / rope["factor"]) if was == "linear" else trained
    if strays := sorted(given.keys() - {"theta", *KEYS.get(kind, given)}):
        kinds = ", ".join(name for name, keys in KEYS.items() if strays[0] in keys)
        raise UsageError(f"The rotary kind {kind} has no rotary.{strays[0]}. Remove it, or set rotary.name to {kinds}.")
    if kind != was:
        rope = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    rope |= {"rope_type": kind, "rope_theta": given.pop("theta", rope["rope_theta"])}
    if kind != "default" and context is not None and (kind != was or context != former):
        rope["factor"] = context / trained
    rope |= given | ({_TRAINED: trained} if kind in ("yarn", "longrope", "llama3") else {})
    if kind != "default" and kind != was and "factor" not in rope:
        raise UsageError(
            f'rotary.name = "{kind}" needs to know how far to stretch. Set model.context or rotary.factor.'
        )
    if kind == "longrope" and not {"short_factor", "long_factor"} <= rope.keys():
        raise UsageError('rotary.name = "longrope" needs rotary.short_factor and rotary.long_factor. Set both.')
    stretched = max(former, round(trained * given["factor"])) if "factor" in given else former
    changes = {"max_position_embeddings": trained if kind == "dynamic" else context or stretched}
    if not in_old_keys:
        return changes | {"rope_parameters": rope}
    theta = rope.pop("rope_theta")
    return changes | {"rope_theta": theta, "rope_scaling": None if kind == "default" else rope}
