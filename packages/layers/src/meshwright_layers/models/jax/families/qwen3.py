"""Qwen3: Llama with a norm on each head of the queries and keys, and perhaps a sliding window in some layers."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention, llama_layer
from meshwright_layers.models.jax.parts.layer import LayerConfig


def read(config: Any) -> DecoderConfig:
    def layer(number: int) -> LayerConfig:
        return llama_layer(config, llama_attention(config, number, bias=config.attention_bias, qk_norm="head"))

    return like_llama(config, layer)


def read_vl(config: Any) -> DecoderConfig:
    """Qwen3-VL's text model. On text, its three kinds of position are one."""
    layer = llama_layer(config, llama_attention(config, bias=config.attention_bias, qk_norm="head"))
    return like_llama(config, lambda _: layer)
