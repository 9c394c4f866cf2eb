"""The JAX decoder adds the balance loss itself."""

from typing import Any

from meshwright_layers.models.jax.decoder import Decoder


def has_router(model: Any) -> bool:
    return isinstance(model, Decoder) and model.config.experts_per_token > 0


def set_balance_weight(model: Decoder, weight: float) -> None:
    model.balance = weight
