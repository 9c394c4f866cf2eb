"""Image-text wrappers. The decoder is their text model, under the names that it has in the wrapper."""

from dataclasses import replace
from typing import Any

from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.families import read_config


def read(config: Any) -> DecoderConfig:
    text = read_config(config.get_text_config())
    return replace(text, prefix="model.language_model", tied=bool(getattr(config, "tie_word_embeddings", False)))


def read_gemma3(config: Any) -> DecoderConfig:
    """transformers' wrapper does not apply its text model's soft cap."""
    return replace(read(config), logit_softcap=None)


def read_smolvlm(config: Any) -> DecoderConfig:
    return replace(read(config), prefix="model.text_model")
