"""Published weights that are stored as (..., out, n), beside a grid of scales."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import ml_dtypes
import numpy as np

from meshwright.arrays import Array
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized.bit_fields import read_fields, signed, unpack_fields
from meshwright_layers.hf.quantized.published import PublishedWeight, Tile, find_tile
from meshwright_layers.hf.quantized.stored_weight import At, checked_scales, count_blocks, read_at, swap_last_axes

_ALL_BYTES = np.arange(256, dtype=np.uint8)
_E4M3_NAN = 0x7F


@dataclass(frozen=True, kw_only=True)
class TiledWeight(PublishedWeight):
    """A weight with a grid of scales, and perhaps one of zero points.

    Attributes:
        codes_key: The array of codes.
        scales_key: That of the scales. Bytes are the exponents of powers of two (E8M0).
        zero_points_key: That of the zero points.
        block_rows: The rows that share a scale. None is all of them.
    """

    codes_key: str
    scales_key: str
    zero_points_key: str | None = None
    block_rows: int | None = 1

    def read_scales(self, at: At, rows: slice) -> Array:
        scales = self._read_grid(self.scales_key, at, rows)
        return checked_scales(scales.view(ml_dtypes.float8_e8m0fnu) if scales.dtype == np.uint8 else scales)

    def read_zero_points(self, at: At, rows: slice) -> Array:
        if self.zero_points_key is None:
            return super().read_zero_points(at, rows)
        return self._read_grid(self.zero_points_key, at, rows).astype(np.int8)

    def _read_grid(self, key: str, at: At, rows: slice) -> Array:
        """The values of these rows' tiles, as (rows, blocks)."""
        if self.block_rows == 1 and len(self.files.shapes[key]) == len(self.shape):
            return read_at(self.files, key, at, rows)
        return self._whole_grid(key, at)[np.arange(rows.start, rows.stop) // (self.block_rows or self.shape[-2])]

    def _whole_grid(self, key: str, at: At) -> Array:
        is_for_whole_stack = math.prod(self.files.shapes[key]) == 1
        values = self.files.read(key) if is_for_whole_stack else read_at(self.files, key, at)
        return values.reshape(count_blocks(self.shape[-2], self.block_rows), -1)


@dataclass(frozen=True, kw_only=True)
class ByteWeight(TiledWeight):
    """FP8 or int8 codes in the dense tensor's own layout, which may so be (..., in, out)."""

    def oriented(self, *, transposed: bool) -> Self:
        if transposed == self.transposed:
            return self
        tile = {"block_rows": self.block_size, "block_size": self.block_rows}
        return replace(self, transposed=transposed, shape=swap_last_axes(self.shape), **tile)  # type: ignore[arg-type]

    def read_codes(self, at: At, rows: slice, columns: slice) -> Array:
        if self.transposed:
            codes = read_at(self.files, self.codes_key, at, columns, rows).T
        else:
            codes = read_at(self.files, self.codes_key, at, rows, columns)
        if codes.dtype == np.int8:
            return codes
        bits = codes.view(np.uint8)
        if (bits & _E4M3_NAN == _E4M3_NAN).any():
            raise ValueError("it holds NaN")
        return bits

    def _read_grid(self, key: str, at: At, rows: slice) -> Array:
        if not self.transposed:
            return super()._read_grid(key, at, rows)
        as_stored = self.oriented(transposed=False)._whole_grid(key, at)
        return as_stored.T[np.arange(rows.start, rows.stop) // (self.block_rows or self.shape[-2])]


@dataclass(frozen=True, kw_only=True)
class PackedIntegers(TiledWeight):
    """Unsigned integers, packed into int32 along the rows. Zero points in int32 are packed down the columns."""

    bits: int

    def read_codes(self, at: At, rows: slice, columns: slice) -> Array:
        fields = read_fields(lambda words: read_at(self.files, self.codes_key, at, rows, words), columns, self.bits)
        return signed(fields, self.bits)

    def read_zero_points(self, at: At, rows: slice) -> Array:
        key = self.zero_points_key
        if key is None or self.files.dtypes[key] != np.int32:
            return super().read_zero_points(at, rows)
        fields = read_fields(lambda words: read_at(self.files, key, at, words).T, rows, self.bits)
        return signed(fields, self.bits).T


@dataclass(frozen=True, kw_only=True)
class FourBitFloats(TiledWeight):
    """E2M1 codes, two in a byte with the first in the low nibble. The scales are bytes too.

    Attributes:
        global_scale_key: For NVFP4, what all of a matrix's E4M3 scales are divided by. MXFP4's are E8M0.
    """

    global_scale_key: str | None = None

    def read_codes(self, at: At, rows: slice, columns: slice) -> Array:
        stored = self.files.shapes[self.codes_key]
        # gpt-oss has an axis of blocks, and then one of their bytes.
        per_step = 2 * math.prod(stored[len(self.shape) :])
        first, skipped = divmod(columns.start, per_step)
        data = read_at(self.files, self.codes_key, at, rows, slice(first, math.ceil(columns.stop / per_step)))
        codes = unpack_fields(data.reshape(len(data), math.prod(data.shape[1:])), 4)
        return codes[:, skipped : skipped + columns.stop - columns.start]

    def read_scales(self, at: At, rows: slice) -> Array:
        indices = self._read_grid(self.scales_key, at, rows).view(np.uint8)
        checked_scales(indices.view(self._scale_dtype))
        return indices

    def read_scale_table(self, at: At) -> Array:
        table = np.nan_to_num(_ALL_BYTES.view(self._scale_dtype).astype(np.float32))
        if self.global_scale_key is None:
            return table
        divisors = self.files.read(self.global_scale_key).astype(np.float32)
        divisor = divisors.reshape(()) if divisors.size == 1 else divisors.reshape(self.shape[:-2])[at]
        with np.errstate(all="ignore"):
            return checked_scales(table / divisor)

    @property
    def _scale_dtype(self) -> type:
        dtype: type = ml_dtypes.float8_e4m3fn if self.codes == "nvfp4" else ml_dtypes.float8_e8m0fnu
        return dtype


def tile_of(files: TensorFiles, scales_key: str, shape: tuple[int, ...], declared: Iterable[Tile]) -> Tile:
    """The tile that each scale of a stored array serves, in a weight of this shape."""
    stored = files.shapes[scales_key]
    stack = shape[:-2]
    if math.prod(stored) in (1, math.prod(stack)):
        return None, None
    grid = stored[len(stack) :]
    if stored[: len(stack)] != stack or len(grid) not in (1, 2):
        raise ValueError(f"scales of the shape {stored} do not fit its shape {shape}")
    return find_tile(shape, grid if len(grid) == 2 else (*grid, 1), declared)
