"""Rotary frequencies, from a config's `rope_parameters`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from meshwright.arrays import Array

ROPE_KINDS = ("default", "linear", "llama3")


def inverse_frequencies(rope: Mapping[str, Any], head_dim: int) -> Array:
    """Radians per position, for each pair of features."""
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
    if rope["rope_type"] == "linear":
        return frequencies / rope["factor"]
    if rope["rope_type"] == "llama3":
        # Pairs that turn often within the trained context are kept, slow ones are slowed further.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return frequencies * (kept + (1 - kept) / rope["factor"])
    return frequencies
