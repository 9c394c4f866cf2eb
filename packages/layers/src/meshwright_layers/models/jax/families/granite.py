"""Granite: Llama with multipliers on the embeddings, the scores, the branches and the logits."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention
from meshwright_layers.models.jax.parts import unsupported
from meshwright_layers.models.jax.parts.layer import LayerConfig
from meshwright_layers.models.jax.parts.mlp import MLPConfig

_GRANITE_4_NAMES = {"gate_up": "shared_mlp.input_linear", "down": "shared_mlp.output_linear"}


def read(config: Any) -> DecoderConfig:
    return _read(config, MLPConfig(width=config.intermediate_size, activation=config.hidden_act, bias=config.mlp_bias))


def read_granite_4(config: Any) -> DecoderConfig:
    """Granite 4's dense models, which transformers counts among its hybrids."""
    if "linear_attention" in config.layer_types:
        raise unsupported("layer type", "mamba")
    if config.num_local_experts:
        raise unsupported("num_local_experts", config.num_local_experts)
    mlp = MLPConfig(
        names=_GRANITE_4_NAMES, width=config.shared_intermediate_size, activation=config.hidden_act, fused=True
    )
    return _read(config, mlp) if config.position_embedding_type == "rope" else _read(config, mlp, rotary=None)


def _read(config: Any, mlp: MLPConfig, **attention_changes: Any) -> DecoderConfig:
    attention = llama_attention(
        config, bias=config.attention_bias, scale=config.attention_multiplier, **attention_changes
    )
    layer = LayerConfig(attention=attention, mlp=mlp, residual_scale=config.residual_multiplier)
    return like_llama(
        config, lambda _: layer, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
    )
