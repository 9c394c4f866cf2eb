"""Qwen3: Llama with a norm on each head of the queries and keys, and perhaps a sliding window in some layers."""

from dataclasses import replace
from typing import Any

from meshwright_layers.models.jax.families import llama
from meshwright_layers.models.jax.families.config import DecoderConfig

_NAMES = llama.NAMES | {
    "layers.attention.q_norm": "model.layers.{}.self_attn.q_norm",
    "layers.attention.k_norm": "model.layers.{}.self_attn.k_norm",
}


def read(config: Any) -> DecoderConfig:
    return replace(
        llama.read_common(config, config.hidden_act),
        names=tuple(_NAMES.items()),
        windows=llama.windows_by_layer_type(config),
        qk_norm=True,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
