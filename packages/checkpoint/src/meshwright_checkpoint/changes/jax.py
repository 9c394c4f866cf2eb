"""Digests of JAX arrays. One never changes, but another may take its place, and a step's results are always new."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from meshwright_checkpoint.arrays import as_bytes
from meshwright_checkpoint.arrays.jax import on_host, shards


def digests(arrays: dict[str, Any], bypass_queue: bool) -> dict[str, int]:
    """Hash this process's elements of each array. There is none for a donated one, or while devices may be stuck."""
    if bypass_queue:
        return {}
    return {name: _digest(x) for name, x in arrays.items() if isinstance(x, jax.Array) and not x.is_deleted()}


def _digest(x: jax.Array) -> int:
    digest = xxhash.xxh3_64()
    for shard in shards(x):
        data = shard.data if on_host(shard.data) else _sums(shard.data)
        digest.update(as_bytes(np.asarray(data)))
    return digest.intdigest()


@jax.jit
def _sums(x: jax.Array) -> jax.Array:
    """Sum each row's bits, weighted by position, so that the whole array need not be copied to the host."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    words = jnp.atleast_1d(x).astype(jnp.uint32)
    odd_weights = 2 * jax.lax.broadcasted_iota(jnp.uint32, words.shape, words.ndim - 1) + 1
    return ((words ^ (words >> 16)) * odd_weights).sum(-1, dtype=jnp.uint32)
