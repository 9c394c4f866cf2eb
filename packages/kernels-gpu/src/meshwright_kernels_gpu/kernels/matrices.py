"""Reads a tile of a matrix that may be quantized. It is dequantized in registers."""

from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np
import triton
import triton.language as tl

from meshwright.arrays import Array, dtype_name
from meshwright.quantized import four_bit_levels
from meshwright_kernels_gpu.kernels.primitives import Value, load_part, wide
from meshwright_kernels_gpu.launching import chip_of
from meshwright_kernels_gpu.support import CODES, ZERO_POINTS
from meshwright_kernels_gpu.tiles import Tile


@dataclass(frozen=True)
class Matrix:
    """How a matrix is stored. It is compiled into a kernel.

    Attributes:
        codes: "dense", "nibbles", "int8" or "fp8".
        width: The number of columns.
        stored: The bytes of codes in a row.
        scales: The scales in a row.
        block: The columns that share a scale, or 0 for the whole row.
        tabled: The scales are indices into a table (double quantization).
        levels: The values of the 16 codes of a 4-bit format.
        lookup: PTX that looks those up, or "" to use selects.
        has_zero_points: The third array is no table, but each block's zero point.
    """

    codes: str
    width: int
    stored: int = 0
    scales: int = 0
    block: int = 0
    tabled: bool = False
    levels: tuple[float, ...] = ()
    lookup: str = ""
    has_zero_points: bool = False

    def options(self, tile: Tile) -> dict[str, int]:
        """A tile's launch options.

        Small or odd blocks load so many scales that shared memory has no room for several pipeline stages.
        """
        is_usual = self.block == 0 or (self.block >= 16 and self.block.bit_count() == 1)
        return (tile if is_usual else tile._replace(stages=1)).options


def describe_matrix(quantizer: str, block_size: int, width: int, codes: Array, scales: Array, like: Array) -> Matrix:
    """For tiles in the dtype of `like`, on its device. The `quantizer` of a dense matrix is empty."""
    if not quantizer:
        return Matrix("dense", int(width))
    levels = four_bit_levels(quantizer) if CODES[quantizer] == "nibbles" else ()
    uses_ptx = levels and chip_of(like).capability and dtype_name(like) != "float32"
    return Matrix(
        codes=CODES[quantizer],
        width=int(width),
        stored=int(codes.shape[-1]),
        scales=int(scales.shape[-1]),
        block=int(block_size),
        tabled=dtype_name(scales) == "uint8",
        levels=levels,
        lookup=_lookup_ptx(levels, dtype_name(like)) if uses_ptx else "",
        has_zero_points=quantizer in ZERO_POINTS,
    )


@cache
def _lookup_ptx(levels: tuple[float, ...], dtype: str) -> str:
    """PTX that turns four bytes of codes into four words, each with a byte's two 16-bit levels.

    `prmt` looks up four bytes at once in a table of eight. So the levels' low bytes, and then their high bytes,
    take two look-ups by a code's low three bits, and a third that chooses between those by its fourth. That is
    2.6 instructions for a weight, where a tree of selects has 19.
    """
    rounded_levels = np.array(levels).astype(getattr(ml_dtypes, dtype, np.float16))
    planes = rounded_levels.view(np.uint8).reshape(16, 2).T
    tables = [[hex(word) for word in np.ascontiguousarray(plane).view("<u4")] for plane in planes]
    lines = [".reg .b32 index, half, a, b, plane0, plane1", "and.b32 index, $4, 0x77777777", "shr.u32 half, $4, 1"]
    lines += ["and.b32 half, half, 0x44444444", "or.b32 half, half, 0x32103210"]
    for first in (0, 2):
        if first:
            lines += ["shr.u32 index, index, 16", "shr.u32 half, half, 16"]
        for plane, words in enumerate(tables):
            lines += [f"prmt.b32 a, {words[0]}, {words[1]}, index", f"prmt.b32 b, {words[2]}, {words[3]}, index"]
            lines += [f"prmt.b32 plane{plane}, a, b, half"]
        lines += [f"prmt.b32 ${first}, plane0, plane1, 0x4051", f"prmt.b32 ${first + 1}, plane0, plane1, 0x6273"]
    return "{" + "; ".join(lines) + ";}"


@triton.jit
def load_matrix(
    arrays: Value, rows: Value, first: Value,
    M: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr, UNROUNDED: tl.constexpr = False,
) -> Value:  # fmt: skip
    """Load and dequantize a tile of `arrays`, which are (codes, scales, table or zero points).

    All these rows must exist. Columns beyond the matrix are finite, but not zero. With `UNROUNDED`, a level times its
    scale stays in f32.
    """
    if M.codes == "dense":
        tile = load_part(arrays[0], rows, first, M.width, COLUMNS)
    else:
        values = _levels_at(arrays[0], rows, first, M, COLUMNS, DTYPE)
        if M.has_zero_points:
            values = _less_zero_points(values, arrays[2] + wide(rows)[:, None] * M.scales, first, M, COLUMNS)
        if UNROUNDED:
            values = values.to(tl.float32)
        starts = arrays[1] + wide(rows)[:, None] * M.scales
        if M.block == 0:
            values *= _scales(starts, 0, arrays[2], M).to(values.dtype)
        elif M.block % COLUMNS == 0:
            values *= _scales(starts, first // M.block, arrays[2], M).to(values.dtype)
        elif COLUMNS % M.block == 0:
            scales = _scales(starts, first // M.block + tl.arange(0, COLUMNS // M.block)[None, :], arrays[2], M)
            blocks = tl.reshape(values, (values.shape[0], COLUMNS // M.block, M.block))
            values = tl.reshape(blocks * scales.to(values.dtype)[:, :, None], values.shape)
        else:
            column_blocks = (first + tl.arange(0, COLUMNS)[None, :]) // M.block
            values *= _scales(starts, column_blocks, arrays[2], M).to(values.dtype)
        tile = values if UNROUNDED else values.to(DTYPE)
    return tile


@triton.jit
def _less_zero_points(levels: Value, starts: Value, first: Value, M: tl.constexpr, COLUMNS: tl.constexpr) -> Value:
    """The differences are small integers, and so exact in 16 bits too. Zero points are laid out as scales are."""
    if M.block % COLUMNS == 0:
        centered = levels - _scales(starts, first // M.block, starts, M).to(levels.dtype)
    elif COLUMNS % M.block == 0:
        zero_points = _scales(starts, first // M.block + tl.arange(0, COLUMNS // M.block)[None, :], starts, M)
        blocks = tl.reshape(levels, (levels.shape[0], COLUMNS // M.block, M.block))
        centered = tl.reshape(blocks - zero_points.to(levels.dtype)[:, :, None], levels.shape)
    else:
        centered = levels - _scales(starts, (first + tl.arange(0, COLUMNS)[None, :]) // M.block, starts, M).to(
            levels.dtype
        )
    return centered


@triton.jit
def _scales(starts: Value, blocks: Value, table: Value, M: tl.constexpr) -> Value:
    blocks += tl.zeros(starts.shape, tl.int32)
    stored = tl.load(starts + blocks, blocks < M.scales, 0)
    return tl.load(table + stored.to(tl.int32)) if M.tabled else stored


@triton.jit
def _levels_at(
    codes: Value, rows: Value, first: Value, M: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr
) -> Value:
    """The values of a tile's codes, before their scales."""
    if M.codes == "nibbles":
        first_byte = tl.multiple_of(tl.cast(first, tl.int32) // 2, COLUMNS // 2)
        packed = load_part(codes, rows, first_byte, M.stored, COLUMNS // 2)
        if M.lookup == "":
            even = _pick(packed >> 4, M, 0, 16)
            odd = _pick(packed, M, 0, 16)
        else:
            words = tl.inline_asm_elementwise(M.lookup, "=r,=r,=r,=r,r", [packed], tl.uint32, True, 4)
            # The assembler sees that this undoes itself when the halves are joined. With shifts, it does not.
            bits = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.int16, tl.int16), True, 1)
            even = bits[0].to(DTYPE, bitcast=True)
            odd = bits[1].to(DTYPE, bitcast=True)
        levels = tl.reshape(tl.join(even, odd), (packed.shape[0], COLUMNS))
    elif M.codes == "fp8":
        # By way of f16, whose exponent's bias is 8 more: not every GPU converts E4M3.
        bits = load_part(codes, rows, first, M.stored, COLUMNS).to(tl.uint16)
        f16_bits = (bits & 0x80) << 8 | (bits & 0x7F) << 7
        levels = f16_bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        levels = load_part(codes, rows, first, M.stored, COLUMNS).to(tl.float32)
    return levels


@triton.jit
def _pick(codes: Value, M: tl.constexpr, LOW: tl.constexpr, COUNT: tl.constexpr) -> Value:
    """The level of each code's low four bits, by a tree of selects."""
    if COUNT == 1:
        level = tl.full(codes.shape, M.levels[LOW], tl.float32)
    else:
        upper = _pick(codes, M, LOW + COUNT // 2, COUNT // 2)
        level = tl.where(codes & (COUNT // 2) != 0, upper, _pick(codes, M, LOW, COUNT // 2))
    return level
