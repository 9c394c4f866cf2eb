"""Gemma 4: heads whose size differs by layer, shared keys and values, embeddings for each layer, perhaps experts."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families import gemma4_parts
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention
from meshwright_layers.models.jax.parts import unsupported
from meshwright_layers.models.jax.parts.experts import ExpertsConfig
from meshwright_layers.models.jax.parts.layer import LayerConfig
from meshwright_layers.models.jax.parts.mlp import MLPConfig


def read(config: Any) -> DecoderConfig:
    if config.num_kv_shared_layers >= config.num_hidden_layers:  # It is a draft model, which reads another's cache.
        raise unsupported("num_kv_shared_layers", config.num_kv_shared_layers)
    layer_inputs = None
    if config.hidden_size_per_layer_input:
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise unsupported("vocab_size_per_layer_input", config.vocab_size_per_layer_input)
        layer_inputs = gemma4_parts.LayerInputsConfig(
            vocab=config.vocab_size_per_layer_input, width=config.hidden_size_per_layer_input
        )
    return like_llama(
        config,
        lambda number: _layer(config, number),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        layer_inputs=layer_inputs,
    )


def _layer(config: Any, number: int) -> LayerConfig:
    layer_type = config.layer_types[number]
    first_reuser = config.num_hidden_layers - config.num_kv_shared_layers
    reuses = number >= first_reuser
    # The last layer of each type that has keys of its own leaves them for the later ones of that type.
    is_last = not reuses and layer_type not in config.layer_types[number + 1 : first_reuser]
    shares = is_last and layer_type in config.layer_types[first_reuser:]
    attention = llama_attention(
        config.per_layer_config[number],
        number,
        bias=config.attention_bias,
        scale=1.0,
        qk_norm="head",
        value_norm=True,
        values_from_keys=config.attention_k_eq_v and layer_type == "full_attention",
        shares_kv=layer_type if shares else None,
        reuses_kv=layer_type if reuses else None,
    )
    mlp_width = config.intermediate_size * (2 if reuses and config.use_double_wide_mlp else 1)
    return gemma4_parts.Gemma4LayerConfig(
        attention=attention,
        mlp=MLPConfig(width=mlp_width, activation=config.hidden_activation),
        norms="both",
        input_width=config.hidden_size_per_layer_input or 0,
        activation=config.hidden_activation,
        experts=_experts(config) if config.enable_moe_block else None,
    )


def _experts(config: Any) -> ExpertsConfig:
    return ExpertsConfig(
        count=config.num_experts,
        per_token=config.top_k_experts,
        width=config.moe_intermediate_size,
        activation=config.hidden_activation,
        fused=True,
    )
