"""Gemma 2: Llama with norms around each branch, soft caps, scaled embeddings, and a sliding window in some layers."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention, llama_layer
from meshwright_layers.models.jax.parts.layer import LayerConfig


def read(config: Any) -> DecoderConfig:
    return like_gemma(config, softcap=config.attn_logit_softcapping)


def like_gemma(config: Any, **attention_changes: Any) -> DecoderConfig:
    scale = config.query_pre_attn_scalar**-0.5

    def layer(number: int) -> LayerConfig:
        attention = llama_attention(config, number, bias=config.attention_bias, scale=scale, **attention_changes)
        return llama_layer(config, attention, norms="both")

    return like_llama(
        config,
        layer,
        zero_centered=True,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )
