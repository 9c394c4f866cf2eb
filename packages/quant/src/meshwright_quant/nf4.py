"""4-bit NormalFloat (Dettmers et al., 2023, arXiv:2305.14314)."""

import math
from typing import Literal

import numpy as np
from pydantic import Field

from meshwright.arrays import Array, framework_of, namespace
from meshwright.interfaces import Quantizer

LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
_BOUNDARIES = ((LEVELS[:-1] + LEVELS[1:]) / 2).tolist()
# The two levels that each byte stands for.
_PAIRS = np.stack([np.repeat(LEVELS, 16), np.tile(LEVELS, 16)], axis=-1)
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
# Elements quantized at a time, which bounds the extra memory. NumPy is fastest inside the cache.
_CHUNK = {"numpy": 2**16, "torch": 2**22, "jax": 2**26}


class NF4(Quantizer):
    """Each block has one absmax, and each weight the nearest of 16 levels times that.

    Two codes share a byte, the first in the high nibble. A row is padded with zeros to whole
    blocks. Where it needs no padding, codes and scales are those of bitsandbytes.
    """

    name: Literal["nf4"] = "nf4"
    block_size: int = Field(64, gt=0, multiple_of=2)

    def quantize(self, weight: Array) -> tuple[Array, Array]:
        xp, width = namespace(weight), weight.shape[-1]
        rows = xp.reshape(weight, (math.prod(weight.shape[:-1]), width))
        step = max(1, _CHUNK[framework_of(weight)] // width)
        chunks = [self._quantize_rows(rows[start : start + step]) for start in range(0, rows.shape[0] or 1, step)]
        codes, scales = (xp.concat(parts) for parts in zip(*chunks, strict=True))
        leading = weight.shape[:-1]
        return xp.reshape(codes, (*leading, codes.shape[1])), xp.reshape(scales, (*leading, scales.shape[1]))

    def _quantize_rows(self, rows: Array) -> tuple[Array, Array]:
        xp, (count, width) = namespace(rows), rows.shape
        rows = xp.astype(rows, xp.float32, copy=False)
        if padding := -width % self.block_size:
            zeros = xp.zeros((count, padding), dtype=xp.float32, device=xp.device_of(rows))
            rows = xp.concat([rows, zeros], axis=1)
        blocks = xp.reshape(rows, (count, rows.shape[1] // self.block_size, self.block_size))
        # XLA flushes subnormals, so for equal bytes everywhere they count as zero. The reciprocal
        # of a huge absmax would be one too, which a power of two avoids without changing a code.
        blocks = xp.where(xp.abs(blocks) < _SMALLEST_NORMAL, 0.0, blocks)
        absmax = xp.max(xp.abs(blocks), axis=-1, keepdims=True)
        shrink = xp.where(absmax > 2.0**125, 0.25, xp.ones_like(absmax))
        scaled = (blocks * shrink) * (1 / xp.where(absmax == 0, 1.0, absmax * shrink))
        codes = xp.zeros_like(scaled, dtype=xp.uint8)
        for boundary in _BOUNDARIES:
            codes += scaled > boundary
        codes = xp.reshape(codes, rows.shape)
        return (codes[:, 0::2] << 4) | codes[:, 1::2], absmax[..., 0]

    def dequantize(self, codes: Array, scales: Array, in_features: int) -> Array:
        xp = namespace(codes)
        blocks = xp.reshape(xp.lookup(_PAIRS, codes), (*scales.shape, self.block_size))
        blocks *= scales[..., None]
        return xp.reshape(blocks, (*codes.shape[:-1], 2 * codes.shape[-1]))[..., :in_features]
