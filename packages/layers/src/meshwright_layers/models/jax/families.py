"""Describes each family that the JAX decoder can be, from its transformers config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from meshwright import UsageError
from meshwright_layers.nn.rotary import KEYS, Rotary

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}

# The checkpoint's name for each of the decoder's modules. {} stands for a layer's or an expert's number.
_EXPERT_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
_LLAMA_NAMES = {
    "embed": "model.embed_tokens",
    "layers.attention_norm": "model.layers.{}.input_layernorm",
    **{f"layers.attention.{x}": f"model.layers.{{}}.self_attn.{x}_proj" for x in "qkvo"},
    **{f"layers.attention.{x}_norm": f"model.layers.{{}}.self_attn.{x}_norm" for x in "qk"},
    "layers.mlp.norm": "model.layers.{}.post_attention_layernorm",
    **{f"layers.mlp.{x}": f"model.layers.{{}}.mlp.{x}_proj" for x in ("gate", "up", "down")},
    "layers.mlp.router": "model.layers.{}.block_sparse_moe.gate",
    **{
        f"layers.mlp.experts.{x}": f"model.layers.{{}}.block_sparse_moe.experts.{{}}.{w}"
        for x, w in _EXPERT_NAMES.items()
    },
    "norm": "model.norm",
    "head": "lm_head",
}
_GEMMA_NAMES = _LLAMA_NAMES | {
    "layers.attention_output_norm": "model.layers.{}.post_attention_layernorm",
    "layers.mlp.norm": "model.layers.{}.pre_feedforward_layernorm",
    "layers.mlp_output_norm": "model.layers.{}.post_feedforward_layernorm",
}
_GPT2_NAMES = {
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


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The decoder's shape. It has either `rotary` or `learned_positions`, and `windows` has each layer's."""

    model_type: str
    vocab: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    activation: str
    norm: str
    eps: float
    tied: bool
    names: tuple[tuple[str, str], ...]
    windows: tuple[int | None, ...]
    initial_std: float
    experts: int = 0
    experts_per_token: int = 0
    gated: bool = True
    fused_qkv: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    sandwich: bool = False
    zero_centered: bool = False
    embedding_scale: float | None = None
    attention_scale: float | None = None
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    # A token whose embedding starts at zero, and gets no gradient as an input.
    padding_id: int | None = None
    rotary: Rotary | None = None
    learned_positions: int | None = None
    attention_dropout: float = 0.0
    # None where the family has no dropout on its embeddings and residual branches.
    residual_dropout: float | None = None
    # Whether the checkpoint stores the blocks' linear layers as (in, out).
    transposed: bool = False


def read_config(config: Any) -> DecoderConfig:
    if config.model_type not in _FAMILIES:
        raise UsageError(
            f"The JAX decoder does not have the {config.model_type} family; it has {', '.join(_FAMILIES)}. "
            "Use --framework torch, which trains any causal language model of transformers."
        )
    if getattr(config, "is_causal", True) is False or getattr(config, "use_bidirectional_attention", None):
        raise _lacks("is_causal", False)
    return _FAMILIES[config.model_type](config)


def _lacks(key: str, value: Any) -> UsageError:
    return UsageError(f"The JAX decoder does not have this model's {key} = {value!r}. Use --framework torch.")


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise _lacks("activation", name)
    return _ACTIVATIONS[name]


def _llama(config: Any) -> DecoderConfig:
    family = config.model_type
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope: Mapping[str, Any] = config.rope_parameters
    if rope["rope_type"] not in KEYS:
        raise _lacks("rope_type", rope["rope_type"])
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _lacks("partial_rotary_factor", rope["partial_rotary_factor"])
    kinds = getattr(config, "layer_types", None) if family in ("gemma2", "qwen2", "qwen3") else None
    kinds = kinds or ["sliding_attention" if family in ("mistral", "mixtral") else ""] * config.num_hidden_layers
    attention_bias = family in ("gemma2", "llama", "qwen3") and config.attention_bias
    return DecoderConfig(
        model_type=config.model_type,
        vocab=config.vocab_size,
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        mlp_width=config.intermediate_size,
        activation=_activation(config.hidden_activation if family == "gemma2" else config.hidden_act),
        norm="rmsnorm",
        eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        names=tuple(_LLAMA_NAMES.items()),
        experts=config.num_local_experts if family == "mixtral" else 0,
        experts_per_token=config.num_experts_per_tok if family == "mixtral" else 0,
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        windows=tuple(config.sliding_window if kind == "sliding_attention" else None for kind in kinds),
        rotary=Rotary.of_config(config),
        initial_std=config.initializer_range,
        padding_id=None if config.pad_token_id is None else config.pad_token_id % config.vocab_size,
        attention_dropout=config.attention_dropout,
    )


def _gemma2(config: Any) -> DecoderConfig:
    return replace(
        _llama(config),
        names=tuple(_GEMMA_NAMES.items()),
        sandwich=True,
        zero_centered=True,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_softcap=config.attn_logit_softcapping,
        logit_softcap=config.final_logit_softcapping,
    )


def _gpt2(config: Any) -> DecoderConfig:
    for key, usual in {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }.items():
        if getattr(config, key, usual) != usual:
            raise _lacks(key, not usual)
    return DecoderConfig(
        model_type=config.model_type,
        vocab=config.vocab_size,
        width=config.n_embd,
        depth=config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        mlp_width=config.n_inner or 4 * config.n_embd,
        activation=_activation(config.activation_function),
        norm="layernorm",
        eps=config.layer_norm_epsilon,
        tied=config.tie_word_embeddings,
        names=tuple(_GPT2_NAMES.items()),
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


_FAMILIES = dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen3"), _llama) | {
    "gemma2": _gemma2,
    "gpt2": _gpt2,
}
