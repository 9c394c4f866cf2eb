"""The model families that the JAX decoder can be. Each has a file, whose `read` translates its transformers config."""

from collections.abc import Callable
from typing import Any

from meshwright import UsageError
from meshwright_layers.models.jax.families import gemma2, gpt2, llama, mistral, mixtral, qwen2, qwen3
from meshwright_layers.models.jax.families.config import DecoderConfig, unsupported

__all__ = ["DecoderConfig", "read_config"]

# By transformers' `model_type`.
_FAMILIES: dict[str, Callable[[Any], DecoderConfig]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "mixtral": mixtral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "gemma2": gemma2.read,
    "gpt2": gpt2.read,
}


def read_config(config: Any) -> DecoderConfig:
    """Translate a transformers config, or raise `UsageError` if the decoder cannot be that model."""
    if config.model_type not in _FAMILIES:
        raise UsageError(
            f"The JAX decoder does not have the {config.model_type} family; it has {', '.join(_FAMILIES)}. "
            "Use --framework torch, which trains any causal language model of transformers."
        )
    if getattr(config, "is_causal", True) is False or getattr(config, "use_bidirectional_attention", None):
        raise unsupported("is_causal", False)
    return _FAMILIES[config.model_type](config)
