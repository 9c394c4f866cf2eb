"""MXFP4 and NVFP4: 4-bit floats (E2M1) in small blocks, whose scales are bytes."""

import math
from itertools import pairwise
from typing import Literal

import ml_dtypes
import numpy as np
from pydantic import Field, field_validator

from meshwright.arrays import Array, namespace
from meshwright_quant.formats.arithmetic import divide_in_place, flush_to_zero
from meshwright_quant.formats.four_bit import Codebook, DoubleQuantized, FourBit

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_EXPONENT_BITS = 0x7F800000
_LARGEST_E4M3 = 448.0


def _values_of_bytes(dtype: type) -> Array:
    """What each byte is as an 8-bit float, with 0 for NaN."""
    return np.nan_to_num(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))


_E8M0 = _values_of_bytes(ml_dtypes.float8_e8m0fnu)
_E4M3 = _values_of_bytes(ml_dtypes.float8_e4m3fn)


class _E2M1(FourBit):
    """A code is a sign, two bits of exponent and one of mantissa."""

    has_scale_table = True

    LARGEST = 6.0
    CODEBOOK = Codebook(*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))

    @field_validator("fit")
    @classmethod
    def _refuse_fitting(cls, fit: bool) -> bool:
        if fit:
            raise ValueError("a scale of one byte is too coarse to be fitted. Remove the key")
        return fit

    def nearest(self, scaled: Array) -> Array:
        xp = namespace(scaled)
        magnitudes = xp.abs(scaled)
        codes = xp.astype(scaled < 0, xp.uint8) * 8
        for code, (lower, upper) in enumerate(pairwise(_MAGNITUDES)):
            middle = (lower + upper) / 2
            # A tie goes to the even code.
            codes += xp.astype(magnitudes >= middle if code % 2 else magnitudes > middle, xp.uint8)
        return codes


class MXFP4(_E2M1):
    """The Open Compute Project's MXFP4, as in gpt-oss: each scale is a power of two, and its byte the exponent."""

    name: Literal["mxfp4"] = "mxfp4"
    """Selects this format."""
    block_size: int = Field(32, gt=0, multiple_of=2)
    """The weights that share a scale. It must be even."""

    def scale_for(self, absmax: Array) -> Array:
        """The largest magnitude then lies from 4 to 8, and is clipped to 6."""
        xp = namespace(absmax)
        return xp.bitcast(xp.bitcast(absmax, xp.int32) & _EXPONENT_BITS, xp.float32) * 0.25

    def tabulate(self, scales: Array) -> tuple[Array, Array]:
        xp = namespace(scales)
        exponents = xp.astype(xp.bitcast(scales, xp.int32) >> 23, xp.uint8)
        return exponents, _for_each_matrix(_E8M0, scales)


class NVFP4(_E2M1, DoubleQuantized):
    """NVIDIA's NVFP4: each scale is an E4M3 float, times one factor for the whole matrix. It cannot `train`."""

    name: Literal["nvfp4"] = "nvfp4"
    """Selects this format."""
    block_size: int = Field(16, gt=0, multiple_of=2)
    """The weights that share a scale. It must be even."""

    def tabulate(self, scales: Array) -> tuple[Array, Array]:
        xp = namespace(scales)
        stack = scales.shape[:-2]
        flat = xp.reshape(scales, (*stack, math.prod(scales.shape[-2:])))
        table = _for_each_matrix(_E4M3, scales)
        if not math.prod(scales.shape):
            return xp.astype(scales, xp.uint8), table
        factor = flush_to_zero(xp.max(flat, axis=-1, keepdims=True) * (1 / _LARGEST_E4M3))
        relative = xp.clip(divide_in_place(flat + 0.0, factor), 0.0, _LARGEST_E4M3)
        indices = xp.bitcast(xp.astype(relative, xp.float8_e4m3fn), xp.uint8)
        return xp.reshape(indices, scales.shape), flush_to_zero(table * factor)


def _for_each_matrix(table: Array, scales: Array) -> Array:
    """A NumPy table as (..., 256), beside the scales."""
    xp = namespace(scales)
    device = xp.device_of(scales)
    indices = xp.arange(256, dtype=xp.int32, device=device)
    return xp.lookup(table, indices + xp.zeros((*scales.shape[:-2], 1), dtype=xp.int32, device=device))
