"""Whole numbers from -7 to 7, two in a byte, times one scale for each block."""

from typing import Literal

from pydantic import Field

from meshwright import namespace
from meshwright.arrays import Array
from meshwright.interfaces import Quantizer


class Int4(Quantizer):
    """A block's largest magnitude becomes 7. A code is its number plus 8, and the first of two is the high nibble."""

    name: Literal["int4"] = "int4"
    block_size: int = Field(32, gt=0, multiple_of=2)
    """How many weights share a scale."""

    def quantize(self, weight: Array) -> tuple[Array, Array]:
        xp = namespace(weight)
        *rows, width = weight.shape
        padding = xp.zeros((*rows, -width % self.block_size), dtype=xp.float32, device=xp.device_of(weight))
        blocks = xp.reshape(xp.concat([xp.astype(weight, xp.float32), padding], axis=-1), (*rows, -1, self.block_size))
        # Multiply by reciprocals, since XLA would turn these divisions into that and get other bits.
        scales = xp.max(xp.abs(blocks), axis=-1) * (1 / 7)
        numbers = xp.round(blocks * (1 / xp.where(scales > 0, scales, 1))[..., None])
        pairs = xp.reshape(xp.astype(numbers + 8, xp.uint8), (*rows, -1, 2))
        return pairs[..., 0] << 4 | pairs[..., 1], scales

    def dequantize(self, codes: Array, scales: Array, in_features: int) -> Array:
        xp = namespace(codes)
        numbers = xp.astype(xp.stack([codes >> 4, codes & 15], axis=-1), xp.float32) - 8
        blocks = xp.reshape(numbers, (*scales.shape, self.block_size)) * scales[..., None]
        return xp.reshape(blocks, (*codes.shape[:-1], 2 * codes.shape[-1]))[..., :in_features]
