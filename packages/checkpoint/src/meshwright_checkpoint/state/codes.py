"""What quantized codes mean. Two formats can have the same shapes and dtypes, so a checkpoint says which it holds."""

from typing import Any

from meshwright import QuantizedArray
from meshwright.interfaces import Quantizer
from meshwright.modules import Module, linear_sites

#: The quantizer's name and options, and the width of the dense weight, as JSON.
Meaning = dict[str, Any]

_CHOICE_OF_LAYERS = {"targets", "ignore", "train"}


def of_layers(model: Module) -> dict[str, Meaning]:
    """By the path of each layer's codes."""
    return {
        site.path_of("codes"): _meaning(site.layout.quantizer, site.layout.in_features)
        for site in linear_sites(model)
        if site.layout.quantizer is not None and "codes" in site.layout.parameters
    }


def of_array(x: Any) -> Meaning | None:
    """Of a quantized array, or of a stand-in, which has one as its `array`."""
    array = x.array if isinstance(getattr(type(x), "array", None), property) else x
    return _meaning(array.quantizer, array.in_features) if isinstance(array, QuantizedArray) else None


def difference(then: Meaning, now: Meaning) -> str | None:
    """An option that only one of them knows is from another version of the quantizer, and does not count."""
    keys = [key for key in then if key in now and then[key] != now[key]]
    if not keys:
        return None
    return f"was quantized with {_listed(then, keys)} and is with {_listed(now, keys)}"


def _meaning(quantizer: Quantizer, in_features: int) -> Meaning:
    return quantizer.model_dump(mode="json", exclude=_CHOICE_OF_LAYERS) | {"in_features": in_features}


def _listed(meaning: Meaning, keys: list[str]) -> str:
    return ", ".join(f"{key} = {meaning[key]!a}" for key in keys)
