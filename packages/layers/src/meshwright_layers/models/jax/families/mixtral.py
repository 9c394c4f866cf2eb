"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.llama import like_llama, llama_attention, llama_layer
from meshwright_layers.models.jax.parts.experts import ExpertsConfig

_NAMES = {
    "router": "block_sparse_moe.gate",
    "experts.gate": "block_sparse_moe.experts.{}.w1",
    "experts.up": "block_sparse_moe.experts.{}.w3",
    "experts.down": "block_sparse_moe.experts.{}.w2",
}


def read(config: Any) -> DecoderConfig:
    experts = ExpertsConfig(
        names=_NAMES,
        count=config.num_local_experts,
        per_token=config.num_experts_per_tok,
        width=config.intermediate_size,
        activation=config.hidden_act,
    )
    layer = llama_layer(config, llama_attention(config, window=config.sliding_window), mlp=experts)
    return like_llama(config, lambda _: layer)
