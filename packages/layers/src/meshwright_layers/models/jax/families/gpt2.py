"""GPT-2: learned positions, LayerNorm, biases, a plain MLP, and linear layers that are stored as (in, out)."""

from typing import Any

from meshwright_layers.models.jax.families.config import DecoderConfig, activation_of, unsupported

_NAMES = {
    "embed": "transformer.wte",
    "positions": "transformer.wpe",
    "layers.attention_norm": "transformer.h.{}.ln_1",
    "layers.attention.qkv": "transformer.h.{}.attn.c_attn",
    "layers.attention.o": "transformer.h.{}.attn.c_proj",
    "layers.mlp.norm": "transformer.h.{}.ln_2",
    "layers.mlp.up": "transformer.h.{}.mlp.c_fc",
    "layers.mlp.down": "transformer.h.{}.mlp.c_proj",
    "norm": "transformer.ln_f",
    "head": "lm_head",
}
# The decoder has only these values of these switches.
_SUPPORTED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}


def read(config: Any) -> DecoderConfig:
    for key, supported in _SUPPORTED.items():
        if getattr(config, key, supported) != supported:
            raise unsupported(key, not supported)
    return DecoderConfig(
        model_type=config.model_type,
        vocab=config.vocab_size,
        width=config.n_embd,
        depth=config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        mlp_width=config.n_inner or 4 * config.n_embd,
        activation=activation_of(config.activation_function),
        norm="layernorm",
        eps=config.layer_norm_epsilon,
        tied=config.tie_word_embeddings,
        names=tuple(_NAMES.items()),
        windows=(None,) * config.n_layer,
        initial_std=config.initializer_range,
        gated=False,
        fused_qkv=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        learned_positions=config.n_positions,
        attention_dropout=config.attn_pdrop,
        residual_dropout=config.resid_pdrop,
        transposed=True,
    )
