"""Gemma 3: Gemma 2 with norms on the queries and keys in place of a soft cap, and two rotary embeddings."""

from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families.gemma2 import like_gemma


def read(config: Any) -> DecoderConfig:
    return like_gemma(config, qk_norm="head")
