"""Attention's arguments, as the options of a `CustomVJP`."""

from typing import Any, NamedTuple

import numpy as np

from meshwright.arrays import Array, framework_of, is_array, namespace

__all__ = ["MAX_WINDOW", "AttentionOptions", "attention_options", "stack_ids"]

#: The largest window. No position comes near it, and sums of two stay below 2^31.
MAX_WINDOW = 2**29


class AttentionOptions(NamedTuple):
    """The constant arguments of an attention kernel.

    Attributes:
        causal: Whether a query sees no later key.
        window: The sliding window's length, or 0 for none.
        offset: The first query's position among the keys.
        scale: Multiplies the scores.
        softcap: The scores' soft cap, or 0 for none.
        dropout: The dropout rate.
    """

    causal: bool
    window: int
    offset: int
    scale: float
    softcap: float
    dropout: float


def attention_options(
    causal: bool, window: int | None, q_offset: Any, scale: float, softcap: float | None, dropout: float
) -> tuple[AttentionOptions, Array | None]:
    """Convert the arguments of `ops.attention` to a kernel's constant options.

    Args:
        causal: Whether a query sees no later key.
        window: The sliding window's length, or None.
        q_offset: The first query's position among the keys: a number, or a scalar array.
        scale: Multiplies the scores.
        softcap: The scores' soft cap, or None.
        dropout: The dropout rate.

    Returns:
        The options and None. If `q_offset` is a torch or JAX array, the options have 0 for it, and the second result
        is that array, as one int32.
    """
    offset = None
    if is_array(q_offset) and framework_of(q_offset) != "numpy":
        xp = namespace(q_offset)
        offset = xp.reshape(xp.astype(q_offset, xp.int32), (1,))
        q_offset = 0
    options = AttentionOptions(
        causal=causal,
        window=min(_as_int(window or 0), MAX_WINDOW),
        offset=_as_int(q_offset),
        scale=float(scale),
        softcap=float(softcap or 0),
        dropout=float(dropout),
    )
    return options, offset


def stack_ids(segment_ids: Array | None, branch_ids: Array | None, positions: Array | None, axis: int) -> Array | None:
    """Join the ids of the queries, or those of the keys, into one argument of a kernel.

    Args:
        segment_ids: (batch, length), or None.
        branch_ids: (batch, length), or None.
        positions: (batch, length), or None.
        axis: Where the new axis goes.

    Returns:
        Without branches, `segment_ids` as they are. With them, an int32 stack of the segments (zeros if there are
        none), the branches, and the positions if there are any.
    """
    if branch_ids is None:
        return segment_ids
    xp = namespace(branch_ids)
    if segment_ids is None:
        segment_ids = xp.zeros_like(branch_ids)
    present = [xp.astype(x, xp.int32, copy=False) for x in (segment_ids, branch_ids, positions) if x is not None]
    return xp.stack(present, axis=axis)


def _as_int(number: Any) -> Any:
    return number.item() if isinstance(number, (np.ndarray, np.generic)) else number
