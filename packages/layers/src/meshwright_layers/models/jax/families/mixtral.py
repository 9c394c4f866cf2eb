"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from dataclasses import replace
from typing import Any

from meshwright_layers.models.jax.families import llama, mistral
from meshwright_layers.models.jax.families.config import DecoderConfig

# The second {} stands for an expert's number.
_NAMES = llama.NAMES | {
    "layers.mlp.router": "model.layers.{}.block_sparse_moe.gate",
    "layers.mlp.experts.gate": "model.layers.{}.block_sparse_moe.experts.{}.w1",
    "layers.mlp.experts.up": "model.layers.{}.block_sparse_moe.experts.{}.w3",
    "layers.mlp.experts.down": "model.layers.{}.block_sparse_moe.experts.{}.w2",
}


def read(config: Any) -> DecoderConfig:
    return replace(
        mistral.read(config),
        names=tuple(_NAMES.items()),
        experts=config.num_local_experts,
        experts_per_token=config.num_experts_per_tok,
    )
