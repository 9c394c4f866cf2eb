"""Chunks in JAX: a scan, which is compiled once for any length."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from meshwright.runtime.run import active


def checkpointed(function: Callable[..., Array], *arrays: Array) -> Any:
    return jax.checkpoint(function)(*arrays)


def by_slices(function: Callable[..., Array], size: int, *arrays: Any) -> Array:
    length = arrays[0].shape[1]
    count = -(-length // size)

    def stack_slices(x: Array) -> Array:
        x = _padded(x, 1, count * size)
        x = x.reshape(x.shape[0], count, size, *x.shape[2:])
        return jnp.moveaxis(x, 1, 0)

    def one_slice(inputs: Any) -> Array:
        start, slices = inputs
        return function(start, *slices)

    starts = size * jnp.arange(count)
    y = lax.map(jax.checkpoint(one_slice, prevent_cse=False), (starts, jax.tree.map(stack_slices, arrays)))
    y = jnp.moveaxis(y, 0, 1)
    return y.reshape(y.shape[0], count * size, *y.shape[3:])[:, :length]


def by_tokens(function: Callable[..., Array], size: int, module: Any, *arrays: Array) -> Array:
    """A chunk takes every n-th token, so that sequences which are sharded along their length stay where they are."""
    length = arrays[0].shape[-2]
    shards = 1 if active.run is None else active.run.length_shards
    count = -(-length // (size * shards))
    size = -(-length // (count * shards)) * shards
    split: Any = nnx.split(module, nnx.RngCount, ...)
    graph, rng_counts, state = split
    uses_rng = False

    def stack_strided(x: Array) -> Array:
        x = _padded(x, x.ndim - 2, count * size)
        x = x.reshape(*x.shape[:-2], size, count, x.shape[-1])
        return jnp.moveaxis(x, -2, 0)

    def one_chunk(counts_before: Any, chunk: Any) -> Any:
        nonlocal uses_rng
        copy = nnx.merge(graph, counts_before, state, copy=True)
        y = function(copy, *chunk)
        counts_after = nnx.state(copy, nnx.RngCount)
        uses_rng |= rng_advanced(counts_before, counts_after)
        return counts_after, y

    step = jax.checkpoint(one_chunk, prevent_cse=False)
    rng_counts, y = lax.scan(step, rng_counts, jax.tree.map(stack_strided, arrays))
    if uses_rng:
        nnx.update(module, rng_counts)
    return jnp.moveaxis(y, 0, -2).reshape(*y.shape[1:-2], count * size, y.shape[-1])[..., :length, :]


def rng_advanced(before: Any, after: Any) -> bool:
    """Whether a random stream was drawn from. If none was, a module that a `jit` closes over must not be updated."""
    return any(old is not new for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True))


def _padded(x: Array, axis: int, size: int) -> Array:
    """Pad with copies of the last token, which no amax and no mask can tell from a real one."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, padding, mode="edge")
