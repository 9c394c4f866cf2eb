"""Sequence packing: where the documents of a packed sequence begin and end.

A run of equal segment ids is one document.
"""

from meshwright import namespace
from meshwright.arrays import Array

__all__ = ["document_numbers", "has_several", "lengths_in", "positions_in"]


def starts(segment_ids: Array) -> Array:
    """True at the first token of each document."""
    xp = namespace(segment_ids)
    first = xp.ones_like(segment_ids[:, :1], dtype=xp.bool)
    return xp.concat([first, segment_ids[:, 1:] != segment_ids[:, :-1]], axis=1)


def document_numbers(segment_ids: Array) -> Array:
    """Number the documents of each sequence, from 1.

    Each token of padding is a document of its own, so that attention skips it.

    Args:
        segment_ids: (batch, length), with 0 for padding.

    >>> import numpy as np
    >>> document_numbers(np.array([[7, 7, 3, 0, 0]])).tolist()
    [[1, 1, 2, 3, 4]]
    """
    xp = namespace(segment_ids)
    return xp.cumulative_sum(starts(segment_ids) | (segment_ids == 0), axis=1, dtype=xp.int32)


def has_several(numbers: Array) -> Array:
    """Whether any sequence has more than one document.

    Args:
        numbers: What `document_numbers` returned.
    """
    return namespace(numbers).any(numbers[:, -1] > 1)


def positions_in(segment_ids: Array) -> Array:
    """Position ids that start again at 0 in each document.

    Args:
        segment_ids: (batch, length).

    >>> import numpy as np
    >>> positions_in(np.array([[1, 1, 1, 2, 2]])).tolist()
    [[0, 1, 2, 0, 1]]
    """
    xp = namespace(segment_ids)
    index = xp.arange(segment_ids.shape[1], device=xp.device_of(segment_ids))
    return index - xp.running_max(index * starts(segment_ids), 1)


def lengths_in(segment_ids: Array) -> Array:
    """The length of each token's document.

    Args:
        segment_ids: (batch, length).

    >>> import numpy as np
    >>> lengths_in(np.array([[1, 1, 1, 2, 2]])).tolist()
    [[3, 3, 3, 2, 2]]
    """
    xp = namespace(segment_ids)
    tokens_before = positions_in(segment_ids)
    tokens_after = xp.flip(positions_in(xp.flip(segment_ids, axis=1)), axis=1)
    return tokens_before + tokens_after + 1


def without_padding(embeddings: Array, segment_ids: Array) -> Array:
    """Zeros in the place of padding's embeddings. Without biases they stay zeros, which `fused_linear` skips.

    Args:
        embeddings: (batch, length, features).
        segment_ids: (batch, length), with 0 for padding.
    """
    return embeddings * (segment_ids != 0)[..., None]
