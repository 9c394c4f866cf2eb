"""Attention's arguments, as the options of passes."""

from typing import Any, NamedTuple

import numpy as np

from meshwright.arrays import Array, framework_of, is_array, namespace

__all__ = ["FAR", "AttentionOptions", "attention_options"]

#: No position comes near this, and sums of two stay below 2^31.
FAR = 2**29


class AttentionOptions(NamedTuple):
    """A window or soft-cap of 0 is none."""

    causal: bool
    window: int
    offset: int
    scale: float
    softcap: float
    dropout: float


def attention_options(
    causal: bool, window: int | None, q_offset: Any, scale: float, softcap: float | None, dropout: float
) -> tuple[AttentionOptions, Array | None]:
    """An offset that is an array comes apart from them, as one int32."""
    offset = None
    if is_array(q_offset) and framework_of(q_offset) != "numpy":
        xp = namespace(q_offset)
        offset = xp.reshape(xp.astype(q_offset, xp.int32), (1,))
        q_offset = 0
    numbers = float(scale), float(softcap or 0), float(dropout)
    return AttentionOptions(causal, min(_as_int(window or 0), FAR), _as_int(q_offset), *numbers), offset


def _as_int(number: Any) -> Any:
    return number.item() if isinstance(number, (np.ndarray, np.generic)) else number
