"""The JAX decoder adds the balance loss itself."""

from typing import Any

from meshwright_layers.models.jax.decoder import Decoder


def can_balance(model: Any) -> bool:
    return isinstance(model, Decoder) and model.config.experts > 0


def set_balance(model: Decoder, weight: float) -> None:
    model.balance = weight
