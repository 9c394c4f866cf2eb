"""Qwen2: Llama with biases on the queries, keys and values, and perhaps a sliding window in some layers."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention, llama_layer


def read(config: Any) -> DecoderConfig:
    return like_llama(config, lambda number: llama_layer(config, llama_attention(config, number, qkv_bias=True)))
