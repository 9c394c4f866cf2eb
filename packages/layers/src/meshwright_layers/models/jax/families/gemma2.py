"""Gemma 2: Llama with sandwich norms, soft caps, scaled embeddings, and a sliding window in some layers."""

from dataclasses import replace
from typing import Any

from meshwright_layers.models.jax.families import llama
from meshwright_layers.models.jax.families.config import DecoderConfig

_NAMES = llama.NAMES | {
    "layers.attention_output_norm": "model.layers.{}.post_attention_layernorm",
    "layers.mlp.norm": "model.layers.{}.pre_feedforward_layernorm",
    "layers.mlp_output_norm": "model.layers.{}.post_feedforward_layernorm",
}


def read(config: Any) -> DecoderConfig:
    return replace(
        llama.read_common(config, config.hidden_activation),
        names=tuple(_NAMES.items()),
        windows=llama.windows_by_layer_type(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        sandwich=True,
        zero_centered=True,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_softcap=config.attn_logit_softcapping,
        logit_softcap=config.final_logit_softcapping,
    )
