"""Quantized matrices, and how a block of one is dequantized in VMEM.

That is done on the transpose. There a byte's two weights are neighbours down the sublanes, just as a word's two bf16
values are, and a scale is repeated down the sublanes too. Nothing then moves across lanes.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import tpu as pltpu

from meshwright import QuantizedArray
from meshwright.quantized import four_bit_levels
from meshwright_kernels_tpu.blocks import rounded_up
from meshwright_kernels_tpu.support import CODES

_SUBLANES = 8


@dataclass(frozen=True)
class Format:
    """How a quantized matrix is stored.

    Attributes:
        codes: "nibbles", "int8" or "fp8".
        block: The columns that share a scale, or None for the whole row.
        levels: The values of the 16 codes of a 4-bit format.
    """

    codes: str
    block: int | None
    levels: tuple[float, ...]

    @classmethod
    def of(cls, matrix: QuantizedArray) -> "Format":
        codes = CODES[matrix.quantizer.name]
        levels = four_bit_levels(matrix.quantizer.name) if codes == "nibbles" else ()
        return cls(codes, matrix.quantizer.block_size, tuple(levels))

    @property
    def per_byte(self) -> int:
        return 2 if self.codes == "nibbles" else 1

    def scale_rows(self, scales: Array, stored: int) -> Array:
        """Lay out scales (..., rows, blocks) as (..., steps, runs, rows), for `stored` bytes of a row in each step.

        A run of bytes shares a scale. It is whole groups of sublanes, or else a single byte.
        """
        if self.block is None:
            return scales.mT[..., None, :, :]
        block = self.block // self.per_byte
        run = math.gcd(block, stored)
        if run % _SUBLANES:
            run = 1
        scales = jnp.repeat(scales.mT, block // run, axis=-2)
        missing = rounded_up(scales.shape[-2], stored // run) - scales.shape[-2]
        scales = jnp.pad(scales, [(0, 0)] * (scales.ndim - 2) + [(0, missing), (0, 0)])
        return scales.reshape(*scales.shape[:-2], -1, stored // run, scales.shape[-1])

    def dequantize_transposed(self, codes: Array, scales: Array, dtype: Any) -> Array:
        """Dequantize to (columns, rows), from codes (rows, bytes) and one step of `scale_rows`."""
        codes = codes.astype(jnp.int32).T
        stored, rows = codes.shape
        runs = len(scales)
        if 1 < runs < stored:
            repeated = [jnp.broadcast_to(scales[run : run + 1], (stored // runs, rows)) for run in range(runs)]
            scales = jnp.concatenate(repeated)
        if self.codes != "nibbles":
            return (self.byte_levels(codes) * scales).astype(dtype)
        even, odd = (_level(codes, self.levels, lowest_bit) * scales for lowest_bit in (16, 1))
        if dtype == jnp.float32:
            return jnp.stack([even, odd], 1).reshape(2 * stored, rows)
        even, odd = (lax.bitcast_convert_type(x.astype(dtype).astype(jnp.float32), jnp.uint32) for x in (even, odd))
        interleaved: Array = pltpu.bitcast(even >> 16 | odd, dtype)
        return interleaved

    def byte_levels(self, codes: Array) -> Array:
        """The levels of 8-bit codes, in f32. E4M3 is decoded from its bits, since v4 cannot convert it."""
        codes = codes.astype(jnp.int32)
        if self.codes == "int8":
            return codes.astype(jnp.float32)
        magnitude = codes & 0x7F
        normal = lax.bitcast_convert_type((magnitude << 20) + (120 << 23), jnp.float32)
        level = jnp.where(magnitude < 8, magnitude.astype(jnp.float32) * 2.0**-9, normal)
        return jnp.where(codes & 0x80 != 0, -level, level)


def block_scales(matrix: QuantizedArray) -> Array:
    """The scales in f32. A table is read by comparing with every index, as a TPU gathers single numbers slowly."""
    scales = matrix.scales
    if matrix.scale_table is not None:
        scales = jnp.where(scales[..., None] == jnp.arange(256), matrix.scale_table[..., None, None, :], 0).sum(-1)
    detached: Array = lax.stop_gradient(scales)
    return detached


def _level(codes: Array, levels: tuple[float, ...], lowest_bit: int) -> Array:
    """The level of the four bits from `lowest_bit` up, by a tree of selects."""
    choices: list[Any] = [jnp.float32(level) for level in levels]
    for bit in range(4):
        is_set = codes & (lowest_bit << bit) != 0
        choices = [jnp.where(is_set, high, low) for low, high in zip(choices[::2], choices[1::2], strict=True)]
    selected: Array = choices[0]
    return selected
