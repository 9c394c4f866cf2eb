"""Qwen3-MoE: Qwen3 with many small experts, in all layers or in some."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention, llama_layer
from meshwright_layers.models.jax.parts.experts import ExpertsConfig
from meshwright_layers.models.jax.parts.layer import LayerConfig


def read(config: Any) -> DecoderConfig:
    return _read(config, window=config.sliding_window, normalize=config.norm_topk_prob)


def read_vl(config: Any) -> DecoderConfig:
    """Qwen3-VL-MoE's text model, whose checkpoints have the experts fused."""
    return _read(config, window=None, fused=True)


def experts_of(config: Any, **changes: Any) -> ExpertsConfig:
    return ExpertsConfig(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        activation=config.hidden_act,
        **changes,
    )


def _read(config: Any, window: int | None, **experts: Any) -> DecoderConfig:
    attention = llama_attention(config, bias=config.attention_bias, qk_norm="head", window=window)

    def layer(number: int) -> LayerConfig:
        is_dense = number in config.mlp_only_layers or (number + 1) % config.decoder_sparse_step
        if is_dense or not config.num_experts:
            return llama_layer(config, attention)
        return llama_layer(config, attention, mlp=experts_of(config, **experts))

    return like_llama(config, layer)
