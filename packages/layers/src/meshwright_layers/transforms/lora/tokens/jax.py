"""`lora.train_tokens` for the JAX decoder."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from meshwright.preparation import Preparation
from meshwright_layers.kernels.jax.linear import linear
from meshwright_layers.models.embeddings import EMBEDDING
from meshwright_layers.nn.token_rows import slots_of
from meshwright_layers.transforms.lora.jax import LoraLinear
from meshwright_layers.transforms.lora.tokens import ROWS, head_rows_role


class TrainedEmbeddings(nnx.Module):
    """The trainable rows of some tokens. Optimizers that treat embeddings apart know this class by its name."""

    def __init__(self, ids: dict[str, tuple[int, ...]], values: dict[str, Array], *, is_tied: bool) -> None:
        for role, value in values.items():
            setattr(self, role, nnx.Param(value))
        self.ids = tuple(ids.items())
        self.head_role = head_rows_role(values, is_tied=is_tied)

    @property
    def tokens(self) -> Array:
        """The tokens whose rows of the head train."""
        assert self.head_role is not None
        return self._ids_of(self.head_role)

    def _ids_of(self, role: str) -> Array:
        return jnp.asarray(dict(self.ids)[role], jnp.int32)

    def embedded(self, ids: Array, looked_up: Array) -> Array:
        """What the frozen table gave for the ids, with the trained rows in their places."""
        if not hasattr(self, EMBEDDING):
            return looked_up
        is_trained, slots = slots_of(jnp.asarray(ids), self._ids_of(EMBEDDING))
        rows = getattr(self, EMBEDDING)[...][slots]
        return jnp.where(is_trained[..., None], rows.astype(looked_up.dtype), looked_up)

    def in_head(self, head: Any, weight: Array) -> Array:
        """The head's weight, with the trained rows in their places. Under an adapter, it is that of `as_head`."""
        return weight.at[self.tokens].set(self._rows_of(head, weight).astype(weight.dtype))

    def columns(self, head: Any, x: Array) -> Array:
        """The head's logits for these tokens. Under an adapter, the input is that of `as_head`."""
        columns: Array = linear(x, self._rows_of(head, x))
        return columns

    def _rows_of(self, head: Any, like: Array) -> Any:
        assert self.head_role is not None
        rows = getattr(self, self.head_role)[...]
        return head.head_rows(rows, self.tokens, like) if isinstance(head, LoraLinear) else rows


def supports_token_rows(model: Any) -> bool:
    """A module cannot be given a sibling's parameters, so the model must apply the rows itself."""
    return hasattr(model, ROWS)


def install(
    preparation: Preparation, ids: dict[str, tuple[int, ...]], values: dict[str, Array], *, is_tied: bool
) -> None:
    setattr(preparation.model, ROWS, TrainedEmbeddings(ids, values, is_tied=is_tied))
