"""Weight formats. What they share is here: rows are cut into blocks, and each block is divided by a scale."""

import math
from abc import abstractmethod
from typing import ClassVar

from meshwright.arrays import Array, framework_of, namespace
from meshwright.interfaces import Quantizer
from meshwright_quant.formats.arithmetic import flush, in_blocks
from meshwright_quant.formats.fitting import fit_blocks

# The most weights quantized at a time. A CPU is fastest inside its cache.
_CPU_CHUNK = {"numpy": 2**16, "torch": 2**18, "jax": 2**20}
_ACCELERATOR_CHUNK = 2**25


class Blockwise(Quantizer):
    """A block's largest magnitude becomes the largest level. A row is padded with zeros to whole blocks.

    With `fit`, the scale is instead the one of least squared error among several.
    """

    fit: bool = False
    """Fit each block's scale, for less error at the same size. Quantizing then takes longer."""

    LARGEST: ClassVar[float]
    #: What `fit` multiplies a scaled block by before rounding it. The first is 1, so the error never grows.
    STRETCHES: ClassVar[tuple[float, ...]]

    @abstractmethod
    def nearest(self, scaled: Array) -> Array:
        """The byte of each value's nearest level."""

    @abstractmethod
    def levels(self, codes: Array) -> Array:
        """The f32 levels of those bytes."""

    def pack(self, codes: Array) -> Array:
        """Rows of those bytes as they are stored."""
        return codes

    def unpack(self, packed: Array) -> Array:
        """The f32 levels of stored rows, as a new array."""
        return self.levels(packed)

    def quantize(self, weight: Array) -> tuple[Array, Array]:
        xp = namespace(weight)
        *leading, width = weight.shape
        rows = xp.reshape(weight, (math.prod(leading), width))
        chunk = _CPU_CHUNK[framework_of(weight)] if xp.device_kind(weight) == "cpu" else _ACCELERATOR_CHUNK
        # Under a trace, the compiler fuses the steps.
        step = max(1, chunk // width if xp.is_concrete(weight) else rows.shape[0])
        starts = range(0, rows.shape[0] or 1, step)
        chunks = [xp.fused(_quantize_rows)(self, rows[start : start + step]) for start in starts]
        codes, scales = (xp.concat(parts) for parts in zip(*chunks, strict=True))
        return xp.reshape(codes, (*leading, codes.shape[1])), xp.reshape(scales, (*leading, scales.shape[1]))

    def dequantize(self, codes: Array, scales: Array, in_features: int) -> Array:
        xp = namespace(codes)
        levels = self.unpack(codes)
        blocks = xp.reshape(levels, (*scales.shape, self.block_size or levels.shape[-1]))
        blocks *= scales[..., None]
        return xp.reshape(blocks, levels.shape)[..., :in_features]


def _quantize_rows(quantizer: Blockwise, rows: Array) -> tuple[Array, Array]:
    xp = namespace(rows)
    blocks = in_blocks(flush(xp.astype(rows, xp.float32, copy=False)), quantizer.block_size or rows.shape[1])
    scales = flush(xp.max(xp.abs(blocks), axis=-1, keepdims=True) * (1 / quantizer.LARGEST))
    # The reciprocal of a huge scale would be subnormal, which a power of two avoids without changing a code.
    shrink = xp.where(scales > 2.0**125, 0.25, xp.ones_like(scales))
    blocks *= shrink
    blocks *= xp.where(scales == 0, 0.0, xp.divide(xp.ones_like(scales), xp.where(scales == 0, 1.0, scales * shrink)))
    if quantizer.fit:
        codes, factors = fit_blocks(blocks, quantizer.STRETCHES, quantizer.nearest, quantizer.levels)
        scales = xp.where(xp.isfinite(scales * factors), flush(scales * factors), scales * xp.sign(factors))
    else:
        codes = quantizer.nearest(blocks)
    return quantizer.pack(xp.reshape(codes, (rows.shape[0], math.prod(codes.shape[1:])))), scales[..., 0]
