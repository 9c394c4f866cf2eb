"""Quantized weight formats. What they share is here: rows are cut into blocks, and each block is divided by a scale."""

import math
from abc import abstractmethod
from typing import ClassVar

from meshwright.arrays import Array, framework_of, namespace
from meshwright.interfaces import Quantizer
from meshwright_quant.formats.arithmetic import divide_in_place, flush_to_zero, in_blocks
from meshwright_quant.formats.fitting import fit_blocks

# The most weights quantized at a time. A CPU is fastest inside its cache.
_CPU_CHUNK = {"numpy": 2**16, "torch": 2**18, "jax": 2**20}
_ACCELERATOR_CHUNK = 2**25


class Blockwise(Quantizer):
    """Blockwise absmax quantization: a block's largest magnitude becomes the largest level.

    A row is padded with zeros to whole blocks. With `fit`, the scale is instead the one of least squared error among
    several.
    """

    fit: bool = False
    """Fit each block's scale, for less error at the same size. Quantizing then takes longer."""

    #: The largest level.
    LARGEST: ClassVar[float]
    #: What `fit` multiplies a scaled block by before rounding it. The first is 1, so the error never grows.
    STRETCHES: ClassVar[tuple[float, ...]]

    @abstractmethod
    def nearest(self, scaled: Array) -> Array:
        """The code of each value's nearest level, in a byte."""

    @abstractmethod
    def levels(self, codes: Array) -> Array:
        """The f32 levels of those codes."""

    def pack(self, codes: Array) -> Array:
        """Rows of those codes as they are stored."""
        return codes

    def unpack(self, packed: Array) -> Array:
        """The f32 levels of stored rows, as a new array."""
        return self.levels(packed)

    def scale_for(self, absmax: Array) -> Array:
        """The scale of a block with this largest magnitude."""
        return absmax * (1 / self.LARGEST)

    def quantize(self, weight: Array) -> tuple[Array, ...]:
        xp = namespace(weight)
        *leading, width = weight.shape
        rows = xp.reshape(weight, (math.prod(leading), width))
        rows_per_chunk = _rows_per_chunk(weight, rows.shape[0])
        starts = range(0, rows.shape[0] or 1, rows_per_chunk)
        chunks = [xp.fused(_quantize_rows)(self, rows[start : start + rows_per_chunk]) for start in starts]
        arrays = [xp.concat(list(parts)) for parts in zip(*chunks, strict=True)]
        return tuple(xp.reshape(array, (*leading, array.shape[1])) for array in arrays)

    def quantize_blocks(self, blocks: Array) -> tuple[Array, ...]:
        """The codes of f32 blocks, which may be overwritten. Then the arrays that have one value for each block."""
        xp = namespace(blocks)
        absmax = xp.max(xp.abs(blocks), axis=-1, keepdims=True)
        scales = flush_to_zero(self.scale_for(absmax))
        blocks = divide_in_place(blocks, scales)
        if not self.fit:
            return self.nearest(blocks), scales
        codes, factors = fit_blocks(blocks, self.STRETCHES, self.nearest, self.levels)
        fitted = scales * factors
        return codes, xp.where(xp.isfinite(fitted), flush_to_zero(fitted), scales * xp.sign(factors))

    def dequantize(self, codes: Array, scales: Array, in_features: int) -> Array:
        xp = namespace(codes)
        levels = self.unpack(codes)
        blocks = xp.reshape(levels, (*scales.shape, self.block_size or levels.shape[-1]))
        blocks *= scales[..., None]
        return xp.reshape(blocks, levels.shape)[..., :in_features]


def _rows_per_chunk(weight: Array, all_rows: int) -> int:
    xp = namespace(weight)
    if not xp.is_concrete(weight):  # Under a trace, the compiler fuses the steps.
        return max(1, all_rows)
    chunk = _CPU_CHUNK[framework_of(weight)] if xp.device_kind(weight) == "cpu" else _ACCELERATOR_CHUNK
    return max(1, chunk // int(weight.shape[-1]))


def _quantize_rows(quantizer: Blockwise, rows: Array) -> tuple[Array, ...]:
    xp = namespace(rows)
    blocks = flush_to_zero(xp.astype(rows, xp.float32, copy=False))
    blocks = in_blocks(blocks, quantizer.block_size or rows.shape[1])
    codes, *by_block = quantizer.quantize_blocks(blocks)
    codes = xp.reshape(codes, (rows.shape[0], math.prod(codes.shape[1:])))
    return quantizer.pack(codes), *(array[..., 0] for array in by_block)
