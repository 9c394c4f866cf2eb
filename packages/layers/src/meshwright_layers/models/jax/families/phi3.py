"""Phi-3 and Phi-4: Llama with fused projections, and perhaps a partial rotary embedding."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention
from meshwright_layers.models.jax.parts.layer import LayerConfig
from meshwright_layers.models.jax.parts.mlp import MLPConfig


def read(config: Any) -> DecoderConfig:
    layer = LayerConfig(
        attention=llama_attention(config, partial_rotary=True, fused_qkv=True, window=config.sliding_window),
        mlp=MLPConfig(width=config.intermediate_size, activation=config.hidden_act, fused=True),
        dropout=config.resid_pdrop,
    )
    return like_llama(config, lambda _: layer)
