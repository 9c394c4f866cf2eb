"""The safetensors header, for streaming a file out. The library writes only with all tensors in memory at once."""

import json
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

__all__ = ["CODES", "Specs", "header"]

#: By name, each tensor's shape and NumPy dtype.
Specs = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]

#: By NumPy dtype, its name in safetensors.
CODES: dict[np.dtype[Any], str] = {
    **{np.dtype(f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    np.dtype(np.bool_): "BOOL",
    np.dtype(ml_dtypes.bfloat16): "BF16",
    np.dtype(ml_dtypes.float8_e4m3fn): "F8_E4M3",
    np.dtype(ml_dtypes.float8_e5m2): "F8_E5M2",
}


def header(specs: Specs) -> bytes:
    """Encode the start of a safetensors file: the header's length, and the header.

    Args:
        specs: The tensors, in the order in which their bytes will follow. A dtype that the format lacks becomes a
            last axis of bytes.
    """
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, (shape, dtype) in specs.items():
        stop = start + math.prod(shape) * dtype.itemsize
        entries[name] = {
            "dtype": CODES.get(dtype, "U8"),
            "shape": shape if dtype in CODES else (*shape, dtype.itemsize),
            "data_offsets": [start, stop],
        }
        start = stop
    encoded = json.dumps(entries).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded
