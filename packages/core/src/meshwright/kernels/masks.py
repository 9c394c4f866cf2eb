"""Attention masks and dropout masks, which kernels compute one tile at a time.

Dropout is a hash of the seed and each element's place. So every kernel and framework drops the same elements, and a
backward pass need not store them.
"""

from meshwright.arrays import Array, namespace

__all__ = [
    "DRAW_RANGE",
    "attention_keep_mask",
    "dropout_keep_mask",
    "query_states",
    "tiles_in_reach",
    "uniform_draws",
    "visible",
]

#: The exclusive upper bound of the hash's random integers.
DRAW_RANGE = 2**24
_MAX_INT32 = 2**31 - 1


def visible(
    q_positions: Array,
    k_positions: Array,
    *,
    causal: bool,
    window: int | None,
    segment_ids: Array | None,
    kv_segment_ids: Array | None,
    mask: Array | None,
    branch_ids: Array | None = None,
    kv_branch_ids: Array | None = None,
    positions: Array | None = None,
    kv_positions: Array | None = None,
) -> Array | None:
    """The attention mask of a tile: which keys each query sees.

    Args:
        q_positions: The queries' indices among the keys, (queries,).
        k_positions: The keys' indices, (keys,).
        causal: Whether a query sees no later key.
        window: A query sees no key that is this far behind it, or farther. None for no sliding window.
        segment_ids: The queries' segments, (batch, queries), or None.
        kv_segment_ids: The keys' segments, (batch, keys), or None.
        mask: Another mask for the tile, or None.
        branch_ids: The queries' branches, (batch, queries), or None.
        kv_branch_ids: The keys' branches, (batch, keys), or None. The queries of every branch see branch 0.
        positions: What the window counts in place of the queries' indices, (batch, queries), or None.
        kv_positions: The same for the keys, (batch, keys), or None.

    Returns:
        Booleans that broadcast to (batch, heads, queries, keys), or None if every query sees every key.
    """
    q = q_positions[None, None, :, None]
    k = k_positions[None, None, None, :]
    conditions = [] if mask is None else [mask]
    if causal:
        conditions.append(k <= q)
    if window is not None and positions is not None and kv_positions is not None:
        conditions.append(positions[:, None, :, None] - kv_positions[:, None, None, :] < min(window, _MAX_INT32))
    elif window is not None:
        conditions.append(k > q - window)
    if segment_ids is not None and kv_segment_ids is not None:
        conditions.append(segment_ids[:, None, :, None] == kv_segment_ids[:, None, None, :])
    if branch_ids is not None and kv_branch_ids is not None:
        key_branches = kv_branch_ids[:, None, None, :]
        conditions.append((key_branches == 0) | (key_branches == branch_ids[:, None, :, None]))
    combined = None
    for condition in conditions:
        combined = condition if combined is None else combined & condition
    return combined


def tiles_in_reach(
    branch_ids: Array, kv_branch_ids: Array, positions: Array | None, kv_positions: Array | None, window: int | None
) -> Array:
    """Which tiles the branches, and a window over their positions, may leave a visible pair in.

    Args:
        branch_ids: The queries' branches, (batch, blocks of queries, queries in a block).
        kv_branch_ids: The keys' branches, (batch, blocks of keys, keys in a block).
        positions: The queries' positions, in the same blocks, or None.
        kv_positions: The keys' positions, or None.
        window: The window that counts them, or None.

    Returns:
        Booleans of shape (batch, blocks of queries, blocks of keys). A tile with False is wholly hidden.
    """
    xp = namespace(branch_ids)
    in_reach = xp.min(branch_ids, axis=2)[:, :, None] <= xp.max(kv_branch_ids, axis=2)[:, None]
    in_reach = in_reach & (xp.max(branch_ids, axis=2)[:, :, None] >= xp.min(kv_branch_ids, axis=2)[:, None])
    in_reach = in_reach | xp.any(kv_branch_ids == 0, axis=2)[:, None]
    if window is None or positions is None or kv_positions is None:
        return in_reach
    least_distance = xp.min(positions, axis=2)[:, :, None] - xp.max(kv_positions, axis=2)[:, None]
    return in_reach & (least_distance < min(window, _MAX_INT32))


def attention_keep_mask(
    seed: int | Array, rate: float, rows: Array, heads: Array, q_positions: Array, k_positions: Array
) -> Array:
    """Attention's dropout mask for a tile, (rows, heads, queries, keys). True keeps a probability.

    Args:
        seed: An integer in [0, 2**31), or an int32 scalar array.
        rate: The dropout rate.
        rows: The sequences' indices in the batch.
        heads: The heads' indices.
        q_positions: The queries' positions.
        k_positions: The keys' positions.
    """
    xp = namespace(rows)
    keys = xp.astype(k_positions, xp.int32)
    return dropout_keep_mask(query_states(seed, rows, heads, q_positions)[..., None], keys, rate)


def query_states(seed: int | Array, *indices: Array) -> Array:
    """Hash states for dropout: the part of the hash that all of a query's keys share.

    Args:
        seed: An integer in [0, 2**31), or an int32 scalar array.
        *indices: Vectors of integers, such as the sequences, the heads and the positions. The int32 result has an
            axis for each.
    """
    xp = namespace(indices[0])
    state = xp.reshape(xp.asarray(seed, dtype=xp.int32, device=xp.device_of(indices[0])), (1,))
    for index in indices:
        state = _murmur(_murmur(state)[..., None] + xp.astype(index, xp.int32))
    return _murmur(state[0])


def dropout_keep_mask(states: Array, k_positions: Array, rate: float) -> Array:
    """A dropout mask from hash states. True keeps an element.

    Args:
        states: From `query_states`.
        k_positions: The int32 indices along the last axis, which broadcast with the states.
        rate: The dropout rate.
    """
    return uniform_draws(states, k_positions) >= round(rate * DRAW_RANGE)


def uniform_draws(states: Array, k_positions: Array) -> Array:
    """Uniform random integers below `DRAW_RANGE`, from hash states.

    Args:
        states: From `query_states`.
        k_positions: The int32 indices along the last axis, which broadcast with the states.
    """
    return _murmur(states + k_positions) & (DRAW_RANGE - 1)


def _murmur(x: Array) -> Array:
    """MurmurHash3's finalizer, in signed integers because torch cannot multiply unsigned ones."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)
