"""The decoder's matrices that are not linear layers: embeddings and routers."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array


def abstract_parameter(*shape: int) -> Any:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Table(nnx.Module):
    def __init__(self, rows: int, width: int, stack: tuple[int, ...] = ()) -> None:
        self.weight = abstract_parameter(*stack, rows, width)


class Embedding(Table):
    """An embedding table of tokens or positions. Optimizers that treat those apart know it by its name."""

    def __call__(self, ids: Array, padding_id: int | None = None, token_rows: Any = None) -> Array:
        """Look up the ids. `token_rows` has the rows of `lora.train_tokens`, and `padding_id` gets no gradient."""
        # An id outside the table gives NaN, where indexing would take the last row in silence.
        rows: Array = jnp.take(self.weight[...], ids, axis=0, mode="fill")
        if token_rows is not None:
            rows = token_rows.embedded(ids, rows)
        if padding_id is None:
            return rows
        return jnp.where((ids == padding_id)[..., None], jax.lax.stop_gradient(rows), rows)
