"""NF4 and FP4, and their double quantization (Dettmers et al., 2023, arXiv:2305.14314)."""

from itertools import pairwise
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from meshwright.arrays import Array, namespace
from meshwright_quant.formats import Blockwise
from meshwright_quant.formats.arithmetic import SMALLEST_NORMAL
from meshwright_quant.formats.scale_tables import SPLITS_PER_ROUND, tabulate


class Codebook:
    """The sixteen levels of a 4-bit format, by code."""

    def __init__(self, *levels: float) -> None:
        self.levels = np.array(levels, np.float32)
        order = np.argsort(self.levels, kind="stable")
        middles = (self.levels[order[:-1]] + self.levels[order[1:]]) / 2
        #: The boundaries between neighbouring levels, and how the code changes at each, modulo 256.
        self.steps = [
            (float(middle) or SMALLEST_NORMAL, int(above - below) % 256)
            for middle, (below, above) in zip(middles, pairwise(order), strict=True)
        ]
        self.lowest = int(order[0])
        #: The two levels that each byte stands for.
        self.pairs = np.stack([np.repeat(self.levels, 16), np.tile(self.levels, 16)], axis=-1)


class FourBit(Blockwise):
    """A 4-bit format. Two codes share a byte, the first in the high nibble.

    Where a row needs no padding, codes and scales are those of bitsandbytes.
    """

    block_size: int = Field(64, gt=0, multiple_of=2)
    """The weights that share a scale. It must be even."""

    LARGEST = 1.0
    CODEBOOK: ClassVar[Codebook]

    def nearest(self, scaled: Array) -> Array:
        xp = namespace(scaled)
        codes = xp.full_like(scaled, self.CODEBOOK.lowest, dtype=xp.uint8)
        for boundary, change in self.CODEBOOK.steps:
            above = xp.astype(scaled > boundary, xp.uint8)
            codes += above if change == 1 else above * change
        return codes

    def levels(self, codes: Array) -> Array:
        return namespace(codes).lookup(self.CODEBOOK.levels, codes)

    def pack(self, codes: Array) -> Array:
        return (codes[:, 0::2] << 4) | codes[:, 1::2]

    def unpack(self, packed: Array) -> Array:
        xp = namespace(packed)
        return xp.reshape(xp.lookup(self.CODEBOOK.pairs, packed), (*packed.shape[:-1], 2 * packed.shape[-1]))


class NF4(FourBit):
    """4-bit NormalFloat, as in QLoRA, with levels at quantiles of the normal distribution.

    They are not symmetric, so a fitted scale may be negative.
    """

    name: Literal["nf4"] = "nf4"
    """Selects this format."""

    STRETCHES = (1.0, -1.0, 1.06, -1.06, 1.13, -1.13, 1.22, -1.22)
    CODEBOOK = Codebook(
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    )


class FP4(FourBit):
    """4-bit floats: a sign, two bits of exponent and one of mantissa, with the levels that bitsandbytes has."""

    name: Literal["fp4"] = "fp4"
    """Selects this format."""

    # Clipping more would lower the squared error a little, and raise the perplexity.
    STRETCHES = (1.0, 1.07, 0.94, 0.88, 0.82, 0.77, 0.72, 0.667)
    # Adding 0.0 turns -0.0 into 0.0.
    CODEBOOK = Codebook(*(sign * level / 12 + 0.0 for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)))


class DoubleQuantized(FourBit):
    """Double quantization: the same codes, with each scale in a byte."""

    has_scale_table = True

    @field_validator("train")
    @classmethod
    def _refuse_training(cls, train: bool) -> bool:
        if train:
            raise ValueError(
                "a scale table is of a whole tensor, which no device has. Train without -dq, or in mxfp4 for nvfp4"
            )
        return train

    def tabulate(self, scales: Array) -> tuple[Array, Array]:
        indices, table = namespace(scales).fused(tabulate)(SPLITS_PER_ROUND, scales)
        return indices, table


class DoubleNF4(DoubleQuantized):
    """`nf4` with double quantization: each scale is a byte that indexes a matrix's table of 256. It cannot `train`."""

    name: Literal["nf4-dq"] = "nf4-dq"
    """Selects this format."""

    STRETCHES = NF4.STRETCHES
    CODEBOOK = NF4.CODEBOOK


class DoubleFP4(DoubleQuantized):
    """`fp4` with double quantization: each scale is a byte that indexes a matrix's table of 256. It cannot `train`."""

    name: Literal["fp4-dq"] = "fp4-dq"
    """Selects this format."""

    STRETCHES = FP4.STRETCHES
    CODEBOOK = FP4.CODEBOOK
