"""Llama, and the architecture that most other families vary."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.parts import PartConfig, unsupported
from meshwright_layers.models.jax.parts.attention import AttentionConfig
from meshwright_layers.models.jax.parts.layer import LayerConfig
from meshwright_layers.models.jax.parts.mlp import MLPConfig
from meshwright_layers.nn.rotary import KEYS, Rotary


def read(config: Any) -> DecoderConfig:
    def layer(number: int) -> LayerConfig:
        mlp = MLPConfig(width=config.intermediate_size, activation=config.hidden_act, bias=config.mlp_bias)
        return llama_layer(config, llama_attention(config, bias=config.attention_bias), mlp=mlp)

    return like_llama(config, layer)


def like_llama(config: Any, layer: Callable[[int], LayerConfig], **changes: Any) -> DecoderConfig:
    """A decoder with RMSNorm and Llama's names.

    Args:
        config: A transformers config that has Llama's keys.
        layer: From a layer's number to its config.
        **changes: Fields of `DecoderConfig`.
    """
    fields = {
        "model_type": config.model_type,
        "vocab": config.vocab_size,
        "width": config.hidden_size,
        "layers": tuple(map(layer, range(config.num_hidden_layers))),
        "tied": bool(getattr(config, "tie_word_embeddings", False)),
        "initial_std": config.initializer_range,
        "padding_id": None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
    }
    if "eps" not in changes:
        fields["eps"] = config.rms_norm_eps
    return DecoderConfig(**fields | changes)


def llama_layer(config: Any, attention: PartConfig, **changes: Any) -> LayerConfig:
    """A layer with a norm before each branch, and by default a gated MLP with no biases.

    Args:
        config: A transformers config that has Llama's keys.
        attention: What mixes the layer's tokens.
        **changes: Fields of `LayerConfig`.
    """
    if "mlp" not in changes:
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        changes["mlp"] = MLPConfig(width=config.intermediate_size, activation=activation)
    return LayerConfig(attention=attention, **changes)


def llama_attention(
    config: Any, number: int | None = None, *, bias: bool = False, partial_rotary: bool = False, **changes: Any
) -> AttentionConfig:
    """Grouped-query attention with a rotary embedding.

    Args:
        config: A transformers config that has Llama's keys.
        number: The layer's number, in a family whose `layer_types` says which layers have the sliding window, and
            perhaps which rotary embedding.
        bias: Whether all four linear layers have biases.
        partial_rotary: Whether the family heeds `partial_rotary_factor`.
        **changes: Fields of `AttentionConfig`.
    """
    layer_type = None if number is None else config.layer_types[number]
    if layer_type not in (None, "full_attention", "sliding_attention"):
        raise unsupported("layer type", layer_type)
    attention = AttentionConfig(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        rotary=changes.pop("rotary") if "rotary" in changes else _rotary(config, layer_type, partial_rotary),
        window=config.sliding_window if layer_type == "sliding_attention" else None,
        qkv_bias=bias,
        output_bias=bias,
        dropout=getattr(config, "attention_dropout", None),
    )
    return replace(attention, **changes)


def _rotary(config: Any, layer_type: str | None, partial_rotary: bool) -> Rotary:
    kind = config.rope_parameters.get(layer_type, config.rope_parameters)["rope_type"]
    if kind not in KEYS:
        raise unsupported("rope_type", kind)
    rotary = Rotary.of_config(config, layer_type)
    if rotary.share != 1 and kind != "proportional" and not partial_rotary:
        raise unsupported("partial_rotary_factor", rotary.share)
    return rotary
