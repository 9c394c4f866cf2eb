"""Mistral: Llama with no biases, and one sliding window, if any, in all layers."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention, llama_layer


def read(config: Any) -> DecoderConfig:
    layer = llama_layer(config, llama_attention(config, window=config.sliding_window))
    return like_llama(config, lambda _: layer)
