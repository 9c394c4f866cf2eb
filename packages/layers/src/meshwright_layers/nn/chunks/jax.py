"""Chunks in JAX: a scan, which is compiled once for any length."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from meshwright.runtime.run import active


def recomputed(function: Callable[..., Array], *arrays: Array) -> Any:
    return jax.checkpoint(function)(*arrays)


def by_runs(function: Callable[..., Array], size: int, *arrays: Any) -> Array:
    length = arrays[0].shape[1]
    count = -(-length // size)

    def runs(x: Array) -> Array:
        return jnp.moveaxis(_padded(x, 1, count * size).reshape(x.shape[0], count, size, *x.shape[2:]), 1, 0)

    one = jax.checkpoint(lambda own: function(own[0], *own[1]), prevent_cse=False)
    y = jnp.moveaxis(lax.map(one, (size * jnp.arange(count), jax.tree.map(runs, arrays))), 0, 1)
    return y.reshape(y.shape[0], count * size, *y.shape[3:])[:, :length]


def by_tokens(function: Callable[..., Array], size: int, module: Any, *arrays: Array) -> Array:
    """A chunk takes every so-manyth token, so that rows which are split along their length stay where they are."""
    length = arrays[0].shape[-2]
    shards = 1 if active.run is None else active.run.length_shards
    count = -(-length // (size * shards))
    size = -(-length // (count * shards)) * shards
    parts: Any = nnx.split(module, nnx.RngCount, ...)
    graph, counts, rest = parts
    has_drawn = []

    def strided(x: Array) -> Array:
        return jnp.moveaxis(
            _padded(x, x.ndim - 2, count * size).reshape(*x.shape[:-2], size, count, x.shape[-1]), -2, 0
        )

    def chunk(counts: Any, own: Any) -> Any:
        y = function(copy := nnx.merge(graph, counts, rest, copy=True), *own)
        has_drawn.append(moved_on(counts, after := nnx.state(copy, nnx.RngCount)))
        return after, y

    counts, y = lax.scan(jax.checkpoint(chunk, prevent_cse=False), counts, jax.tree.map(strided, arrays))
    if any(has_drawn):
        nnx.update(module, counts)
    return jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-2], count * size, y.shape[-1])[..., :length, :]


def moved_on(before: Any, after: Any) -> bool:
    """Whether a random stream was drawn from. If none was, a module that a `jit` closes over must not be updated."""
    return any(a is not b for a, b in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True))


def _padded(x: Array, axis: int, size: int) -> Array:
    """With copies, which no amax and no mask can tell from a real token."""
    return jnp.pad(x, [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)], mode="edge")
