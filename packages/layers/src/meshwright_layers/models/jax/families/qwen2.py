"""Qwen2: Llama with biases on the queries, keys and values, and perhaps a sliding window in some layers."""

from dataclasses import replace
from typing import Any

from meshwright_layers.models.jax.families import llama
from meshwright_layers.models.jax.families.config import DecoderConfig


def read(config: Any) -> DecoderConfig:
    return replace(
        llama.read_common(config, config.hidden_act),
        windows=llama.windows_by_layer_type(config),
        qkv_bias=True,
    )
