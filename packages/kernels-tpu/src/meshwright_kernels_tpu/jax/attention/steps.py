"""The list of the blocks in which some query sees some key. The grid walks it, and so fetches no other."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from meshwright import UsageError
from meshwright_kernels_tpu.blocks import ceil_div
from meshwright_kernels_tpu.jax.attention.pairs import Marks, Rules
from meshwright_kernels_tpu.jax.launching import padded

# A step is a word: 14 bits for its block of queries, 14 for its block of keys, and these flags.
FIRST = 1
LAST = 2
WORKS = 4
_BITS = 14
# Half of the scalar memory.
_MOST_STEPS = 2**17


class Steps(NamedTuple):
    """`words` has `stride` steps for each row, or with a stride of 0 one list for all."""

    words: Array
    stride: int
    longest: Array


def read(words: Any, stride: int, row: Any, step: Any) -> tuple[Array, Array, Array]:
    """A step's block of queries, its block of keys, and its flags."""
    word = words[row * stride + step]
    return word >> (_BITS + 3), (word >> 3) & (2**_BITS - 1), word


def visible_blocks(rules: Rules, marks: Marks, lengths: tuple[int, int], queries: int, keys: int) -> Array:
    """Booleans, (batch or 1, blocks of queries, blocks of keys)."""
    counts = ceil_div(lengths[0], queries), ceil_div(lengths[1], keys)
    if math.prod(counts) > _MOST_STEPS or max(counts) > 2**_BITS:
        raise UsageError(
            f"attention: {lengths[0]:,} queries by {lengths[1]:,} keys are too many blocks of {queries} by {keys} for "
            "a TPU's scalar memory. Split the length over mesh.sp, or set larger pallas.blocks."
        )
    seen = jnp.ones((1, *counts), bool)
    ahead = marks.offset + queries * jnp.arange(counts[0])[:, None] - keys * jnp.arange(counts[1])
    if rules.causal:
        seen &= ahead + queries > 0
    if rules.window:
        seen &= ahead - keys + 1 < rules.window
    if marks.q_segments is not None and marks.k_segments is not None:
        q, k = (
            padded(ids, size, mode="edge").reshape(len(ids), -1, size)
            for ids, size in ((marks.q_segments, queries), (marks.k_segments, keys))
        )
        seen &= (q.min(2)[:, :, None] <= k.max(2)[:, None]) & (q.max(2)[:, :, None] >= k.min(2)[:, None])
    if marks.mask is not None:
        mask = padded(marks.mask.any(1), keys, queries)
        seen &= mask.reshape(len(mask), -1, keys, mask.shape[2] // queries, queries).any((2, 4)).mT
    return seen if seen.size <= _MOST_STEPS else seen.any(0, keepdims=True)


def steps_of(seen: Array, first_key_block: Any = 0) -> Steps:
    """A block of queries that sees nothing has one step, which does no work. So have those after a list's end."""
    rows, _, columns = seen.shape
    taken = seen | (~seen.any(2, keepdims=True) & (jnp.arange(columns) == 0))
    count = jnp.cumsum(taken, 2)
    flags = (FIRST * (count == 1) + LAST * (count == count[..., -1:]) + WORKS * seen) * taken
    taken = taken.reshape(rows, -1)
    flags = flags.reshape(rows, -1)
    order = jnp.argsort(~taken, axis=1, stable=True)
    lengths = taken.sum(1, keepdims=True)
    flags = jnp.take_along_axis(flags, order, 1)
    places = jnp.arange(order.shape[1])
    i = jnp.take_along_axis(order, jnp.minimum(places, lengths - 1), 1) // columns
    # An idle step stays at the keys of the last that worked, so that nothing is fetched for it.
    j = jnp.take_along_axis(order, lax.cummax(jnp.where(flags & WORKS, places, 0), 1), 1) % columns
    words = i << (_BITS + 3) | (j + first_key_block) << 3 | flags
    return Steps(words.ravel().astype(jnp.int32), order.shape[1] * (rows > 1), lengths.max().astype(jnp.int32))
