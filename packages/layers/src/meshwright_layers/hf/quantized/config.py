"""Finds the `quantization_config` in a model's config.json, and refuses one that cannot be loaded."""

from typing import Any

from meshwright import UsageError
from meshwright.errors import summary
from meshwright.installing import needs_package
from meshwright.registry import registry
from meshwright_layers.hf.quantized import BITSANDBYTES, CONFIG_KEYS
from meshwright_layers.hf.quantized.methods import METHODS


def quantization_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """That section of config.json, always with its `quant_method`. A wrapper may have it in its `text_config`."""
    sections = (config, config.get("text_config") or {})
    candidates = (section.get(key) for section in sections for key in CONFIG_KEYS)
    found = next(filter(None, candidates), None)
    if found is None:
        return None
    if not isinstance(found, dict):
        return {"quant_method": str(found)}
    # Early versions of transformers, which had no other method, named none.
    is_bitsandbytes = "load_in_8bit" in found or "load_in_4bit" in found
    method = found.get("quant_method") or (BITSANDBYTES if is_bitsandbytes else "a method that it does not name")
    return found | {"quant_method": str(method).lower().replace("compressed_tensors", "compressed-tensors")}


def is_stored_quantized(name: str, config: dict[str, Any]) -> bool:
    """Whether a config.json says that the model is quantized. It raises if it is, and cannot be loaded."""
    quantization = quantization_config(config)
    if quantization is None:
        return False
    method = quantization["quant_method"]
    if method not in METHODS:
        raise UsageError(
            f"{name} is stored quantized by {method}, and only these methods load: {', '.join(METHODS)}. "
            "Name the original model, and add [quant] to the plan."
        )
    try:
        obstacle = METHODS[method].obstacle(quantization)
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(f"The quantization_config of {name} is damaged ({summary(error)}). Fetch it again.") from None
    if obstacle:
        raise unsupported_error(name, method, obstacle)
    if "quant" not in registry().names("sections"):
        raise UsageError(needs_package(f"{name}, which is stored quantized,", "quant"))
    return True


def unsupported_error(name: str, method: str, obstacle: str) -> UsageError:
    return UsageError(
        f"{name} is stored quantized by {method}, and cannot be loaded: it has {obstacle}. "
        "Name the original model, and add [quant] to the plan."
    )
