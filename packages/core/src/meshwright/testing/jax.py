"""Differentiates a kernel case in JAX, under jit."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.testing.kernels import cotangent


def array(value: Any, dtype: str | None = None) -> jax.Array:
    return jnp.asarray(value, dtype)


def results_and_gradients(call: Callable[..., tuple[jax.Array, ...]], inputs: list[jax.Array]) -> list[Any]:
    def both(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        results, pull_back = jax.vjp(call, *inputs)
        return (*results, *pull_back(tuple(jnp.asarray(cotangent(y.shape), y.dtype) for y in results)))

    return [np.asarray(x) for x in jax.jit(both)(*inputs)]
