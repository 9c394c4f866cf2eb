"""OLMo 2 and 3: Llama with a norm after each branch, and norms over all heads of the queries and of the keys."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention, llama_layer
from meshwright_layers.models.jax.parts.layer import LayerConfig


def read(config: Any) -> DecoderConfig:
    has_layer_types = config.model_type != "olmo2"

    def layer(number: int) -> LayerConfig:
        attention = llama_attention(
            config, number if has_layer_types else None, bias=config.attention_bias, qk_norm="all"
        )
        return llama_layer(config, attention, norms="output")

    return like_llama(config, layer)
