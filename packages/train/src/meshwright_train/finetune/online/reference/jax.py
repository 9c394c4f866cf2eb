"""In JAX the model is handed the other arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright_train.finetune.online.reference import InitialWeights


def keep_initial_weights(model: nnx.Module) -> InitialWeights:
    initial = jax.tree.map(jnp.copy, _parameters(model))  # The first update donates the model's own.

    @contextmanager
    def initial_weights() -> Iterator[None]:
        current = _parameters(model)
        nnx.update(model, initial)
        try:
            yield
        finally:
            nnx.update(model, current)

    return initial_weights


def _parameters(model: nnx.Module) -> Any:
    """The arrays alone. Their variables would change with the model."""
    return nnx.to_pure_dict(nnx.state(model, nnx.Param))
