"""Integers with a zero point for each block, as GPTQ, AWQ and compressed-tensors store them."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field, field_validator

from meshwright.arrays import Array, namespace
from meshwright_quant.formats import Blockwise
from meshwright_quant.formats.arithmetic import divide_in_place, flush_to_zero
from meshwright_quant.formats.four_bit import Codebook, FourBit


class _ZeroPoints(Blockwise):
    """Asymmetric quantization: a weight is (level - zero point) * scale, and the levels span a block's range."""

    block_size: int = Field(128, gt=0, multiple_of=2)
    """The group size: the weights that share a scale and a zero point. It must be even."""

    extra_arrays: ClassVar[Mapping[str, Literal["block", "column"]]] = {"zero_points": "block"}

    @field_validator("fit")
    @classmethod
    def _refuse_fitting(cls, fit: bool) -> bool:
        if fit:
            raise ValueError("a format with zero points has no fitted scales. Remove the key")
        return fit

    def quantize_blocks(self, blocks: Array) -> tuple[Array, ...]:
        xp = namespace(blocks)
        smallest_level = -self.LARGEST - 1
        # The range includes 0, so that the zero point is a level, and 0 stays exact.
        low = xp.clip(xp.min(blocks, axis=-1, keepdims=True), None, 0.0)
        high = xp.clip(xp.max(blocks, axis=-1, keepdims=True), 0.0, None)
        half_range = flush_to_zero(high * 0.5) - flush_to_zero(low * 0.5)  # The whole might overflow.
        scales = flush_to_zero(half_range * (2 / (self.LARGEST - smallest_level)))
        zero_points = xp.clip(smallest_level - xp.round(divide_in_place(low, scales)), smallest_level, self.LARGEST)
        levels = xp.round(divide_in_place(blocks, scales)) + zero_points
        return self.nearest(xp.clip(levels, smallest_level, self.LARGEST)), scales, xp.astype(zero_points, xp.int8)

    def dequantize(self, codes: Array, scales: Array, in_features: int, **extras: Array) -> Array:
        xp = namespace(codes)
        levels = self.unpack(codes)
        blocks = xp.reshape(levels, (*scales.shape, self.block_size))
        blocks -= xp.astype(extras["zero_points"], xp.float32)[..., None]
        blocks *= scales[..., None]
        return xp.reshape(blocks, levels.shape)[..., :in_features]


class _ActivationOrder(_ZeroPoints):
    """GPTQ's activation order: a block's columns need not be neighbours, and `groups` has each column's block.

    Only calibration finds such an order, so a weight that is quantized here keeps its own.
    """

    extra_arrays: ClassVar[Mapping[str, Literal["block", "column"]]] = {"zero_points": "block", "groups": "column"}

    def quantize(self, weight: Array) -> tuple[Array, ...]:
        xp = namespace(weight)
        groups = xp.arange(weight.shape[-1], dtype=xp.int32, device=xp.device_of(weight)) // self.block_size
        for_each_matrix = xp.zeros((*weight.shape[:-2], 1), dtype=xp.int32, device=xp.device_of(weight))
        return *super().quantize(weight), groups + for_each_matrix

    def dequantize(self, codes: Array, scales: Array, in_features: int, **extras: Array) -> Array:
        xp = namespace(codes)
        groups = extras["groups"]

        def by_column(by_block: Array) -> Array:
            if groups.ndim == 1:
                return xp.take(by_block, groups, axis=-1)
            for_each_row = xp.broadcast_to(groups[..., None, :], (*by_block.shape[:-1], in_features))
            return xp.take_along_axis(by_block, for_each_row, axis=-1)

        values = self.unpack(codes)[..., :in_features]
        values -= by_column(xp.astype(extras["zero_points"], xp.float32))
        values *= by_column(scales)
        return values


class _FourBitIntegers(_ZeroPoints, FourBit):
    LARGEST = 7.0
    CODEBOOK = Codebook(*range(-8, 8))

    def nearest(self, scaled: Array) -> Array:
        xp = namespace(scaled)
        return xp.astype(scaled + 8, xp.uint8)


class _EightBitIntegers(_ZeroPoints):
    LARGEST = 127.0

    def nearest(self, scaled: Array) -> Array:
        xp = namespace(scaled)
        return xp.astype(scaled, xp.int8)

    def levels(self, codes: Array) -> Array:
        xp = namespace(codes)
        return xp.astype(codes, xp.float32)


class Int4ZeroPoints(_FourBitIntegers):
    """4-bit integers with zero points, as in GPTQ and AWQ. A code is its level, from -8 to 7, plus 8."""

    name: Literal["int4-zp"] = "int4-zp"
    """Selects this format."""


class Int8ZeroPoints(_EightBitIntegers):
    """8-bit integers with zero points."""

    name: Literal["int8-zp"] = "int8-zp"
    """Selects this format."""


class Int4ActivationOrder(_ActivationOrder, _FourBitIntegers):
    """`int4-zp` with each column's block in an array, which holds GPTQ's `desc_act` checkpoints."""

    name: Literal["int4-actorder"] = "int4-actorder"
    """Selects this format."""


class Int8ActivationOrder(_ActivationOrder, _EightBitIntegers):
    """`int8-zp` with each column's block in an array, which holds GPTQ's `desc_act` checkpoints."""

    name: Literal["int8-actorder"] = "int8-actorder"
    """Selects this format."""
