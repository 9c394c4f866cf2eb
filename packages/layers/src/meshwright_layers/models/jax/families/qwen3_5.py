"""Qwen3.5: Gated DeltaNet layers between gated attention layers, with dense MLPs or with experts."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families import qwen3_moe
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention
from meshwright_layers.models.jax.parts import PartConfig, activation_of, unsupported
from meshwright_layers.models.jax.parts.delta_net import DeltaNetConfig
from meshwright_layers.models.jax.parts.layer import LayerConfig
from meshwright_layers.models.jax.parts.mlp import MLPConfig

_SHARED_NAMES = {name: f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}


def read(config: Any) -> DecoderConfig:
    return _read(config, MLPConfig(width=config.intermediate_size, activation=config.hidden_act))


def read_moe(config: Any) -> DecoderConfig:
    shared = MLPConfig(names=_SHARED_NAMES, width=config.shared_expert_intermediate_size, activation=config.hidden_act)
    return _read(config, qwen3_moe.experts_of(config, shared=shared))


def _read(config: Any, mlp: PartConfig) -> DecoderConfig:
    if activation_of(config.hidden_act) != "silu":  # It is the short convolution's too.
        raise unsupported("hidden_act", config.hidden_act)
    attention = llama_attention(
        config, bias=config.attention_bias, partial_rotary=True, qk_norm="head", output_gate=True
    )
    delta_net = DeltaNetConfig(
        key_heads=config.linear_num_key_heads,
        heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        convolution_size=config.linear_conv_kernel_dim,
    )

    def layer(number: int) -> LayerConfig:
        return LayerConfig(
            attention=delta_net if config.layer_types[number] == "linear_attention" else attention, mlp=mlp
        )

    return like_llama(config, layer, zero_centered=True)
