"""Where the documents of packed rows begin and end. A run of equal segment ids is one document."""

from meshwright import namespace
from meshwright.arrays import Array

__all__ = ["document_numbers", "has_several", "lengths_in", "positions_in"]


def starts(segment_ids: Array) -> Array:
    """True at the first token of each document."""
    xp = namespace(segment_ids)
    first = xp.ones_like(segment_ids[:, :1], dtype=xp.bool)
    return xp.concat([first, segment_ids[:, 1:] != segment_ids[:, :-1]], axis=1)


def document_numbers(segment_ids: Array) -> Array:
    """They count from 1 in each row. Each token of padding is a document of its own, so that attention skips it."""
    xp = namespace(segment_ids)
    return xp.cumulative_sum(starts(segment_ids) | (segment_ids == 0), axis=1, dtype=xp.int32)


def has_several(numbers: Array) -> Array:
    """Whether any row of `document_numbers` has more than one."""
    return namespace(numbers).any(numbers[:, -1] > 1)


def positions_in(segment_ids: Array) -> Array:
    """Each token's place in its document."""
    xp = namespace(segment_ids)
    index = xp.arange(segment_ids.shape[1], device=xp.device_of(segment_ids))
    return index - xp.running_max(index * starts(segment_ids), 1)


def lengths_in(segment_ids: Array) -> Array:
    """The length of each token's document."""
    xp = namespace(segment_ids)
    return positions_in(segment_ids) + xp.flip(positions_in(xp.flip(segment_ids, axis=1)), axis=1) + 1
