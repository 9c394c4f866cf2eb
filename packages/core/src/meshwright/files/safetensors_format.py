"""The header of a safetensors file. The library writes only with all of a file's tensors in memory at once."""

import json
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

__all__ = ["CODES", "Specs", "header"]

Specs = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]

CODES = {
    np.dtype(dtype): code
    for code, dtype in {
        **{f"{kind.upper()}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
        **{f"F{8 * size}": f"f{size}" for size in (2, 4, 8)},
        "BOOL": np.bool_,
        "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
    }.items()
}


def header(specs: Specs) -> bytes:
    """For tensors that will follow in this order. A dtype that the format lacks becomes a last axis of bytes."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, (shape, dtype) in specs.items():
        entries[name] = {
            "dtype": CODES.get(dtype, "U8"),
            "shape": shape if dtype in CODES else (*shape, dtype.itemsize),
            "data_offsets": [start, start := start + math.prod(shape) * dtype.itemsize],
        }
    encoded = json.dumps(entries).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded
