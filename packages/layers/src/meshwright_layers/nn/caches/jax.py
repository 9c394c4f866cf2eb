"""Writes to a cache. XLA does so in place if the cache is donated."""

import jax.numpy as jnp
from jax import Array, tree

from meshwright.arrays.jax import stowed, unstowed


def put(whole: Array, layer: Array, page: Array, slot: Array, is_written: Array, x: Array) -> Array:
    place = layer, page, jnp.where(is_written, slot, whole.shape[2])
    parts = stowed((whole, x.astype(whole.dtype)))
    written: Array = unstowed(tree.map(lambda old, new: old.at[place].set(new, mode="drop"), *parts))
    return written


def put_row(lengths: Array, layer: Array, row: Array) -> Array:
    return lengths.at[layer].set(row)
