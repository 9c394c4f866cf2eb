"""The list of the blocks in which some query sees some key. The grid walks it, and so fetches no other."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from meshwright import UsageError
from meshwright.kernels.masks import tiles_in_reach
from meshwright_kernels_tpu.blocks import ceil_div
from meshwright_kernels_tpu.jax.attention.pairs import MaskInputs, ScoreRules
from meshwright_kernels_tpu.jax.launching import padded

# A step is a word: 14 bits for its block of queries, 14 for its block of keys, and these flags.
FIRST = 1  # Of its block of queries.
LAST = 2
ACTIVE = 4  # Some pair is visible, so there is work to do.
_BITS = 14
# Half of the scalar memory.
_MAX_STEPS = 2**17


class Steps(NamedTuple):
    """`words` has `stride` steps for each sequence, or with a stride of 0 one list for all."""

    words: Array
    stride: int
    longest: Array


def read(words: Any, stride: int, row: Any, step: Any) -> tuple[Array, Array, Array]:
    """A step's block of queries, its block of keys, and its flags."""
    word = words[row * stride + step]
    return word >> (_BITS + 3), (word >> 3) & (2**_BITS - 1), word


def visible_blocks(
    rules: ScoreRules, mask_inputs: MaskInputs, lengths: tuple[int, int], queries: int, keys: int
) -> Array:
    """Which blocks have a visible pair, as booleans of shape (batch or 1, blocks of queries, blocks of keys)."""
    counts = ceil_div(lengths[0], queries), ceil_div(lengths[1], keys)
    if math.prod(counts) > _MAX_STEPS or max(counts) > 2**_BITS:
        raise UsageError(
            f"attention: {lengths[0]:,} queries by {lengths[1]:,} keys are too many blocks of {queries} by {keys} for "
            "a TPU's scalar memory. Split the length over mesh.sp, or set larger pallas.blocks."
        )
    visible = jnp.ones((1, *counts), bool)
    distance = mask_inputs.offset + queries * jnp.arange(counts[0])[:, None] - keys * jnp.arange(counts[1])
    if rules.causal:
        visible &= distance + queries > 0
    if rules.window and mask_inputs.q_positions is None:
        visible &= distance - keys + 1 < rules.window
    if mask_inputs.q_segments is not None and mask_inputs.k_segments is not None:
        q_ids = _in_blocks(mask_inputs.q_segments, queries)
        k_ids = _in_blocks(mask_inputs.k_segments, keys)
        visible &= (q_ids.min(2)[:, :, None] <= k_ids.max(2)[:, None]) & (
            q_ids.max(2)[:, :, None] >= k_ids.min(2)[:, None]
        )
    if mask_inputs.q_branches is not None:
        branches = _in_blocks(mask_inputs.q_branches, queries), _in_blocks(mask_inputs.k_branches, keys)
        positions = _in_blocks(mask_inputs.q_positions, queries), _in_blocks(mask_inputs.k_positions, keys)
        visible &= tiles_in_reach(*branches, *positions, rules.window)
    if mask_inputs.mask is not None:
        mask = padded(mask_inputs.mask.any(1), keys, queries)
        visible &= mask.reshape(len(mask), -1, keys, mask.shape[2] // queries, queries).any((2, 4)).mT
    return visible if visible.size <= _MAX_STEPS else visible.any(0, keepdims=True)


def _in_blocks(ids: Array | None, block_size: int) -> Any:
    return None if ids is None else padded(ids, block_size, mode="edge").reshape(len(ids), -1, block_size)


def list_steps(visible: Array, first_key_block: Any = 0) -> Steps:
    """List the visible blocks as steps.

    A block of queries that sees nothing has one step, which does no work. Nor do the steps after a list's end.
    """
    rows, _, columns = visible.shape
    is_listed = visible | (~visible.any(2, keepdims=True) & (jnp.arange(columns) == 0))
    count = jnp.cumsum(is_listed, 2)
    flags = (FIRST * (count == 1) + LAST * (count == count[..., -1:]) + ACTIVE * visible) * is_listed
    is_listed = is_listed.reshape(rows, -1)
    flags = flags.reshape(rows, -1)
    order = jnp.argsort(~is_listed, axis=1, stable=True)
    lengths = is_listed.sum(1, keepdims=True)
    flags = jnp.take_along_axis(flags, order, 1)
    positions = jnp.arange(order.shape[1])
    i = jnp.take_along_axis(order, jnp.minimum(positions, lengths - 1), 1) // columns
    # An idle step stays at the keys of the last that worked, so that nothing is fetched for it.
    last_active = lax.cummax(jnp.where(flags & ACTIVE, positions, 0), 1)
    j = jnp.take_along_axis(order, last_active, 1) % columns
    words = i << (_BITS + 3) | (j + first_key_block) << 3 | flags
    stride = order.shape[1] if rows > 1 else 0
    return Steps(words.ravel().astype(jnp.int32), stride, lengths.max().astype(jnp.int32))
