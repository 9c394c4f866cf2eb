"""Llama, and the architecture that most other families vary."""

from dataclasses import replace
from typing import Any

from meshwright_layers.models.jax.families.config import DecoderConfig, activation_of, unsupported
from meshwright_layers.nn.rotary import KEYS, Rotary

#: The checkpoint's name for each of the decoder's modules. {} stands for a layer's number.
NAMES = {
    "embed": "model.embed_tokens",
    "layers.attention_norm": "model.layers.{}.input_layernorm",
    "layers.attention.q": "model.layers.{}.self_attn.q_proj",
    "layers.attention.k": "model.layers.{}.self_attn.k_proj",
    "layers.attention.v": "model.layers.{}.self_attn.v_proj",
    "layers.attention.o": "model.layers.{}.self_attn.o_proj",
    "layers.mlp.norm": "model.layers.{}.post_attention_layernorm",
    "layers.mlp.gate": "model.layers.{}.mlp.gate_proj",
    "layers.mlp.up": "model.layers.{}.mlp.up_proj",
    "layers.mlp.down": "model.layers.{}.mlp.down_proj",
    "norm": "model.norm",
    "head": "lm_head",
}


def read(config: Any) -> DecoderConfig:
    return replace(
        read_common(config, config.hidden_act),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def read_common(config: Any, activation: str) -> DecoderConfig:
    """What the Llama-like families share: RMSNorm, RoPE and a gated MLP, with no biases and no sliding window."""
    rope = config.rope_parameters
    if rope["rope_type"] not in KEYS:
        raise unsupported("rope_type", rope["rope_type"])
    if rope.get("partial_rotary_factor", 1) != 1:
        raise unsupported("partial_rotary_factor", rope["partial_rotary_factor"])
    return DecoderConfig(
        model_type=config.model_type,
        vocab=config.vocab_size,
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        mlp_width=config.intermediate_size,
        activation=activation_of(activation),
        norm="rmsnorm",
        eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        names=tuple(NAMES.items()),
        windows=(None,) * config.num_hidden_layers,
        rotary=Rotary.of_config(config),
        initial_std=config.initializer_range,
        padding_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
        attention_dropout=config.attention_dropout,
    )


def windows_by_layer_type(config: Any) -> tuple[int | None, ...]:
    """Each layer's window, for a family whose `layer_types` says which layers slide."""
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in layer_types)
