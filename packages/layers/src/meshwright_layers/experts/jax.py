"""The JAX decoder's experts are stacks of linear layers already."""

from typing import Any

from meshwright_layers.architectures.jax.decoder import Decoder


def unfuse(model: Any) -> list[str]:
    return []


def can_balance(model: Any) -> bool:
    return isinstance(model, Decoder) and model.config.experts > 0


def set_balance(model: Decoder, weight: float) -> None:
    model.balance = weight
