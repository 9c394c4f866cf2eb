"""Writes to a KV cache. XLA does so in place if the cache is donated."""

import jax.numpy as jnp
from jax import Array, tree

from meshwright.arrays.jax import bf16_as_bits, bf16_from_bits


def write_slots(stored: Array, layer: Array, page: Array, slot: Array, is_written: Array, x: Array) -> Array:
    # A slot beyond the page is dropped.
    index = layer, page, jnp.where(is_written, slot, stored.shape[2])
    operands = bf16_as_bits((stored, x.astype(stored.dtype)))
    written: Array = bf16_from_bits(tree.map(lambda old, new: old.at[index].set(new, mode="drop"), *operands))
    return written


def write_lengths(lengths: Array, layer: Array, new_lengths: Array) -> Array:
    return lengths.at[layer].set(new_lengths)
