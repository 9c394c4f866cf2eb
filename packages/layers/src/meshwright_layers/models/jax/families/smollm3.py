"""SmolLM3: Llama with no rotary embedding in some layers."""

from dataclasses import replace
from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention
from meshwright_layers.models.jax.parts.layer import LayerConfig
from meshwright_layers.models.jax.parts.mlp import MLPConfig


def read(config: Any) -> DecoderConfig:
    mlp = MLPConfig(width=config.intermediate_size, activation=config.hidden_act, bias=config.mlp_bias)

    def layer(number: int) -> LayerConfig:
        attention = llama_attention(config, number, bias=config.attention_bias)
        if not config.no_rope_layers[number]:  # Despite its name, it has 1 for a layer that rotates.
            attention = replace(attention, rotary=None)
        return LayerConfig(attention=attention, mlp=mlp)

    return like_llama(config, layer)
