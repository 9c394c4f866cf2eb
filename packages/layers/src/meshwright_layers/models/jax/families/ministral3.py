"""Ministral 3: Mistral whose queries grow with their position."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention, llama_layer


def read(config: Any) -> DecoderConfig:
    rope = config.rope_parameters
    attention = llama_attention(
        config,
        window=config.sliding_window,
        query_growth=rope.get("llama_4_scaling_beta") or 0.0,
        growth_period=rope.get("original_max_position_embeddings") or config.max_position_embeddings,
    )
    return like_llama(config, lambda _: llama_layer(config, attention))
