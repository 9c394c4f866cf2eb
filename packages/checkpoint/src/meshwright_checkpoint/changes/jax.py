"""A JAX array never changes, but another may take its place, and a step's results are new arrays in any case."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from meshwright_checkpoint.arrays import as_bytes
from meshwright_checkpoint.arrays.jax import on_host, shards


def digests(arrays: dict[str, Any], aside: bool) -> dict[str, int]:
    """Of this process's elements. Nothing is known of a donated array, or while the devices may be stuck."""
    readable = {name: x for name, x in arrays.items() if isinstance(x, jax.Array) and not (aside or x.is_deleted())}
    return {name: _digest(x) for name, x in readable.items()}


def _digest(x: jax.Array) -> int:
    digest = xxhash.xxh3_64()
    for shard in shards(x):
        digest.update(as_bytes(np.asarray(shard.data if on_host(shard.data) else _sums(shard.data))))
    return digest.intdigest()


@jax.jit
def _sums(x: jax.Array) -> jax.Array:
    """Each row's bits, weighted by their places, which spares a device the copy of all to the host."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    words = jnp.atleast_1d(x).astype(jnp.uint32)
    places = 2 * jax.lax.broadcasted_iota(jnp.uint32, words.shape, words.ndim - 1) + 1
    return ((words ^ (words >> 16)) * places).sum(-1, dtype=jnp.uint32)
