"""Where the documents of a packed sequence begin, for the ops that carry something from token to token."""

from meshwright.arrays import Array, namespace

__all__ = ["boundaries", "delayed", "reaches_back"]


def boundaries(segment_ids: Array) -> Array:
    """True at each token whose segment id differs from that of the token before it, and so never at the first.

    Args:
        segment_ids: (batch, length) integers.

    >>> import numpy as np
    >>> boundaries(np.array([[4, 4, 7, 4]])).tolist()
    [[False, False, True, True]]
    """
    xp = namespace(segment_ids)
    return segment_ids != xp.concat([segment_ids[:, :1], segment_ids[:, :-1]], axis=1)


def delayed(x: Array, steps: int) -> Array:
    """Move an array along its second axis, and fill in zeros.

    Args:
        x: (batch, length, ...).
        steps: Token t gets the value of token t - steps. It may be negative.
    """
    if steps == 0:
        return x
    xp = namespace(x)
    zeros = xp.zeros_like(x[:, : abs(steps)])
    return xp.concat([zeros, x[:, :-steps]] if steps > 0 else [x[:, -steps:], zeros], axis=1)


def reaches_back(segment_ids: Array, steps: int) -> Array:
    """True at each token that has `steps` earlier tokens in its own run of equal segment ids.

    Args:
        segment_ids: (batch, length) integers.
        steps: How far back.

    >>> import numpy as np
    >>> reaches_back(np.array([[4, 4, 4, 7, 4]]), 2).tolist()
    [[False, False, True, False, False]]
    """
    xp = namespace(segment_ids)
    numbers = 1 + xp.cumulative_sum(boundaries(segment_ids), axis=1, dtype=xp.int32)
    return numbers == delayed(numbers, steps)
