"""Which keys a query sees, and which pairs dropout keeps. Kernels apply these to one tile at a time."""

from meshwright.arrays import Array, namespace

__all__ = ["DRAWS", "draws", "keeps", "kept", "query_states", "visible"]

DRAWS = 2**24


def visible(
    q_positions: Array,
    k_positions: Array,
    *,
    causal: bool,
    window: int | None,
    segment_ids: Array | None,
    kv_segment_ids: Array | None,
    mask: Array | None,
) -> Array | None:
    """Booleans that broadcast to (batch, heads, queries, keys), or None if every pair is visible."""
    q = q_positions[None, None, :, None]
    k = k_positions[None, None, None, :]
    conditions = [] if mask is None else [mask]
    if causal:
        conditions.append(k <= q)
    if window is not None:
        conditions.append(k > q - window)
    if segment_ids is not None and kv_segment_ids is not None:
        conditions.append(segment_ids[:, None, :, None] == kv_segment_ids[:, None, None, :])
    seen = None
    for condition in conditions:
        seen = condition if seen is None else seen & condition
    return seen


def kept(seed: int | Array, rate: float, rows: Array, heads: Array, q_positions: Array, k_positions: Array) -> Array:
    """The dropout mask, (rows, heads, queries, keys): a hash of the seed and each pair's place.

    So every kernel and framework drops the same pairs, and a backward pass need not store them.
    """
    keys = namespace(rows).astype(k_positions, namespace(rows).int32)
    return keeps(query_states(seed, rows, heads, q_positions)[..., None], keys, rate)


def query_states(seed: int | Array, *indices: Array) -> Array:
    """The part of the hash that a query's pairs share, with an axis for each of its rows, heads and positions."""
    xp = namespace(indices[0])
    state = xp.reshape(xp.asarray(seed, dtype=xp.int32, device=xp.device_of(indices[0])), (1,))
    for index in indices:
        state = _mix(_mix(state)[..., None] + xp.astype(index, xp.int32))
    return _mix(state[0])


def keeps(states: Array, k_positions: Array, rate: float) -> Array:
    return draws(states, k_positions) >= round(rate * DRAWS)


def draws(states: Array, k_positions: Array) -> Array:
    """Uniform integers below `DRAWS`."""
    return _mix(states + k_positions) & (DRAWS - 1)


def _mix(x: Array) -> Array:
    """MurmurHash3's finalizer, in signed integers because torch cannot multiply unsigned ones."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ ((x >> 16) & 0xFFFF)
