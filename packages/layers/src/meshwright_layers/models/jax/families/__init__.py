"""The model families that the JAX decoder can be, and what a plugin needs to add one.

A family is a function from a transformers config to a `DecoderConfig`, which the hook `meshwright_model_families`
offers under the config's `model_type`.
"""

from typing import Any

from meshwright.registry import registry
from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention, llama_layer
from meshwright_layers.models.jax.parts import PartConfig, unsupported
from meshwright_layers.models.jax.parts.attention import AttentionConfig
from meshwright_layers.models.jax.parts.convolution import ConvolutionConfig
from meshwright_layers.models.jax.parts.delta_net import DeltaNetConfig
from meshwright_layers.models.jax.parts.experts import ExpertsConfig
from meshwright_layers.models.jax.parts.layer import LayerConfig
from meshwright_layers.models.jax.parts.mlp import MLPConfig

__all__ = [
    "AttentionConfig",
    "ConvolutionConfig",
    "DecoderConfig",
    "DeltaNetConfig",
    "ExpertsConfig",
    "LayerConfig",
    "MLPConfig",
    "PartConfig",
    "like_llama",
    "llama_attention",
    "llama_layer",
    "read_config",
    "unsupported",
]

_KIND = "model_families"


def read_config(config: Any) -> DecoderConfig:
    """Translate a transformers config with its family's function, or raise `UsageError` if there is none.

    Args:
        config: A transformers config.
    """
    families = registry().names(_KIND)
    if config.model_type not in families:
        message = (
            f"The JAX decoder does not have the {config.model_type} family; it has {', '.join(families)}. "
            "Use --framework torch, which trains any causal language model of transformers, or add the family with "
            "a plugin: see docs/plugins.md#a-model-family."
        )
        raise registry().missing(config.model_type, message)
    # With "vision", only the tokens of an image see later ones.
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if is_bidirectional or getattr(config, "is_causal", True) is False:
        raise unsupported("is_causal", False)
    decoder: DecoderConfig = registry().find(_KIND, config.model_type).load()(config)
    return decoder
