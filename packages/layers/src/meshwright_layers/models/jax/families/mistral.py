"""Mistral: Llama with no biases, and one sliding window, if any, in all layers."""

from dataclasses import replace
from typing import Any

from meshwright_layers.models.jax.families import llama
from meshwright_layers.models.jax.families.config import DecoderConfig


def read(config: Any) -> DecoderConfig:
    return replace(
        llama.read_common(config, config.hidden_act),
        windows=(config.sliding_window,) * config.num_hidden_layers,
    )
