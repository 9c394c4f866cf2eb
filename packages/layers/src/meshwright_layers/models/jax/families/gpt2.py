"""GPT-2: learned positions, LayerNorm, biases, a plain MLP, and linear layers that are stored as (in, out)."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.parts import unsupported
from meshwright_layers.models.jax.parts.attention import AttentionConfig
from meshwright_layers.models.jax.parts.layer import LayerConfig
from meshwright_layers.models.jax.parts.mlp import MLPConfig

# The decoder has only these values of these switches.
_SUPPORTED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}


def read(config: Any) -> DecoderConfig:
    for key, supported in _SUPPORTED.items():
        if getattr(config, key, supported) != supported:
            raise unsupported(key, not supported)
    attention = AttentionConfig(
        names={"qkv": "attn.c_attn", "o": "attn.c_proj"},
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        fused_qkv=True,
        qkv_bias=True,
        output_bias=True,
        dropout=config.attn_pdrop,
    )
    mlp = MLPConfig(
        names={"up": "mlp.c_fc", "down": "mlp.c_proj"},
        width=config.n_inner or 4 * config.n_embd,
        activation=config.activation_function,
        gated=False,
        bias=True,
    )
    layer = LayerConfig(
        names={"attention_norm": "ln_1", "mlp_norm": "ln_2"}, attention=attention, mlp=mlp, dropout=config.resid_pdrop
    )
    return DecoderConfig(
        model_type=config.model_type,
        vocab=config.vocab_size,
        width=config.n_embd,
        layers=(layer,) * config.n_layer,
        eps=config.layer_norm_epsilon,
        tied=config.tie_word_embeddings,
        initial_std=config.initializer_range,
        norm="layernorm",
        prefix="transformer",
        names={"embed": "wte", "positions": "wpe", "norm": "ln_f", "layers": "h.{}"},
        embedding_dropout=config.embd_pdrop,
        learned_positions=config.n_positions,
        transposed=True,
    )
