"""The decoder's matrices that are no linear layers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array


class Table(nnx.Module):
    def __init__(self, rows: int, width: int, stack: tuple[int, ...] = ()) -> None:
        self.weight: Any = nnx.Param(jax.ShapeDtypeStruct((*stack, rows, width), jnp.float32))


class Embedding(Table):
    """A table of tokens or positions. Optimizers that treat those apart know it by its name."""

    def __call__(self, ids: Array, padding_id: int | None = None, trained: Any = None) -> Array:
        """The rows of the ids. `trained` has those of `lora.train_tokens`."""
        # An id outside the table gives NaN, where indexing would take the last row in silence.
        rows: Array = jnp.take(self.weight[...], ids, axis=0, mode="fill")
        rows = rows if trained is None else trained.embedded(ids, rows)
        if padding_id is None:
            return rows
        return jnp.where((ids == padding_id)[..., None], jax.lax.stop_gradient(rows), rows)
