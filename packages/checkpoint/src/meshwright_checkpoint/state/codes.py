"""The quantization format of stored codes. Two can have the same shapes and dtypes, so a checkpoint says which."""

from typing import Any

from meshwright import QuantizedArray
from meshwright.interfaces import Quantizer
from meshwright.modules import Module, linear_sites

#: What codes mean: the quantizer's name and options, and the dense weight's `in_features`, as JSON.
Meaning = dict[str, Any]

# These options choose which layers are quantized or train, and say nothing of the codes.
_LAYER_SELECTION_OPTIONS = {"targets", "ignore", "fused_experts", "train"}


def of_layers(model: Module) -> dict[str, Meaning]:
    """The format of each quantized layer, by the path of its codes."""
    return {
        site.path_of("codes"): _meaning(site.layout.quantizer, site.layout.in_features)
        for site in linear_sites(model)
        if site.layout.quantizer is not None and "codes" in site.layout.parameters
    }


def of_array(x: Any) -> Meaning | None:
    """The format of a `QuantizedArray`, or of an implicit array, which has one as its `array`."""
    is_implicit = isinstance(getattr(type(x), "array", None), property)
    array = x.array if is_implicit else x
    return _meaning(array.quantizer, array.in_features) if isinstance(array, QuantizedArray) else None


def difference(saved: Meaning, current: Meaning) -> str | None:
    """Describe how two formats differ. An option that only one has is from another version, and does not count."""
    keys = [key for key in saved if key in current and saved[key] != current[key]]
    if not keys:
        return None
    return f"was quantized with {_format_options(saved, keys)} and is with {_format_options(current, keys)}"


def _meaning(quantizer: Quantizer, in_features: int) -> Meaning:
    return quantizer.model_dump(mode="json", exclude=_LAYER_SELECTION_OPTIONS) | {"in_features": in_features}


def _format_options(meaning: Meaning, keys: list[str]) -> str:
    return ", ".join(f"{key} = {meaning[key]!a}" for key in keys)
