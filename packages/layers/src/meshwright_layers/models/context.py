"""A model's context length, and the changes to its config by which a plan lengthens it."""

import math
from typing import Any

from meshwright import UsageError
from meshwright_layers.nn.rotary import KEYS, Rotary
from meshwright_layers.options import RotaryOptions

_TRAINED = "original_max_position_embeddings"
# The kinds whose config keeps the trained context under that key.
_RECORD_TRAINED = ("yarn", "longrope", "llama3")


def context_of(config: Any) -> int | None:
    """The most tokens that a transformers config allows, if it says."""
    context = getattr(config, "max_position_embeddings", None)
    rope = _rope_of(config)
    if not isinstance(context, int) or context < 2:
        return None
    if rope.get("rope_type") == "dynamic":
        return round(context * float(rope["factor"]))
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Model cards tell users to change only the factor.
        return max(context, round(rope["factor"] * rope.get(_TRAINED, context)))
    return context


def fixed_rotary_length(config: Any) -> float:
    """The length up to which a document's rotary frequencies do not depend on it."""
    kind = _rope_of(config).get("rope_type")
    return Rotary.of_config(config).trained if kind in ("dynamic", "longrope") else math.inf


def lengthened(config: Any, options: RotaryOptions | None, context: int | None, *, in_old_keys: bool) -> dict[str, Any]:
    """The keys of config.json that change. Applied to their own result, the same options change nothing more.

    Args:
        config: The model's transformers config.
        options: The plan's [rotary].
        context: The plan's `model.context`.
        in_old_keys: Write `rope_theta` and `rope_scaling`, as older configs have them, and not `rope_parameters`.
    """
    former = context_of(config)
    rope = _rope_of(config)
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

    trained = rope.get(_TRAINED, config.max_position_embeddings)
    if rope["rope_type"] == "linear":
        trained = round(trained / rope["factor"])
    rope = _changed_rope(rope, options, trained, context, former)
    kind = rope["rope_type"]
    if kind == "dynamic":
        positions = trained
    elif context:
        positions = context
    elif options.factor is not None:
        positions = max(former, round(trained * options.factor))
    else:
        positions = former
    if not in_old_keys:
        return {"max_position_embeddings": positions, "rope_parameters": rope}
    theta = rope.pop("rope_theta")
    scaling = None if kind == "default" else rope
    return {"max_position_embeddings": positions, "rope_theta": theta, "rope_scaling": scaling}


def _rope_of(config: Any) -> dict[str, Any]:
    return dict(getattr(config, "rope_parameters", None) or {})


def _changed_rope(
    old: dict[str, Any], options: RotaryOptions, trained: int, context: int | None, former_context: int
) -> dict[str, Any]:
    """The `rope_parameters` after the plan's [rotary]."""
    planned = options.model_dump(mode="json", exclude_none=True)
    kind = planned.pop("name", old["rope_type"])
    is_new_kind = kind != old["rope_type"]
    _check_keys(kind, planned)
    rope: dict[str, Any]
    if is_new_kind:
        # A wrapper's "mrope" keys say which features follow an image's rows and columns, whatever the kind.
        rope = {key: old[key] for key in old if key in ("rope_theta", "partial_rotary_factor") or "mrope" in key}
        if kind == "llama3":
            rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    else:
        rope = dict(old)
    rope["rope_type"] = kind
    rope["rope_theta"] = planned.pop("theta", rope["rope_theta"])
    if kind != "default" and context is not None and (is_new_kind or context != former_context):
        rope["factor"] = context / trained
    rope |= planned
    if kind in _RECORD_TRAINED:
        rope[_TRAINED] = trained
    if kind != "default" and is_new_kind and "factor" not in rope:
        raise UsageError(
            f'rotary.name = "{kind}" needs to know how far to stretch. Set model.context or rotary.factor.'
        )
    if kind == "longrope" and not {"short_factor", "long_factor"} <= rope.keys():
        raise UsageError('rotary.name = "longrope" needs rotary.short_factor and rotary.long_factor. Set both.')
    return rope


def _check_keys(kind: str, planned: dict[str, Any]) -> None:
    """Refuse a key that the kind lacks. A kind that only transformers knows may have any."""
    if kind not in KEYS:
        return
    if strays := sorted(planned.keys() - {"theta", *KEYS[kind]}):
        kinds = ", ".join(name for name, keys in KEYS.items() if strays[0] in keys)
        raise UsageError(f"The rotary kind {kind} has no rotary.{strays[0]}. Remove it, or set rotary.name to {kinds}.")
