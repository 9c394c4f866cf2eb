"""What published formats share: a weight is (level - zero point) * scale, with one scale for each tile."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright.state_map import Index
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized.stored_weight import At, Format, StoredWeight, count_blocks, in_activation_order

#: The rows and the columns that share a scale. None is all of them.
Tile = tuple[int | None, int | None]

# A format that needs blocks repeats a row's one scale at most so many columns apart.
_LONGEST_BLOCK = 128
_FOUR_BIT_FORMATS = ("int4-zp", "mxfp4", "nvfp4")
_FORMATS_WITH_ROW_SCALES = ("int8", "fp8")


@dataclass(frozen=True, kw_only=True)
class PublishedWeight(StoredWeight):
    """A method says how its codes and scales are read, and this class lays them out as our quantizers do.

    Attributes:
        codes: The name of our format with these codes, in their natural order.
        block_size: The columns that share a scale. None is a whole row.
        groups_key: The array that has each column's block, if a block's columns are not neighbours.
    """

    codes: str
    block_size: int | None
    groups_key: str | None = None

    @abstractmethod
    def read_codes(self, at: At, rows: slice, columns: slice) -> Array:
        """One byte for each weight: an integer's level as int8, or a float's bits as uint8."""

    @abstractmethod
    def read_scales(self, at: At, rows: slice) -> Array:
        """(rows, blocks): in f32, or as indices into `read_scale_table`."""

    def read_zero_points(self, at: At, rows: slice) -> Array:
        """(rows, blocks), as int8."""
        return np.zeros((rows.stop - rows.start, count_blocks(self.shape[-1], self.block_size)), np.int8)

    def read_scale_table(self, at: At) -> Array:
        raise NotImplementedError

    @property
    def format(self) -> Format:
        name = self.codes if self.groups_key is None else in_activation_order(self.codes)
        if self.block_size is not None or self.codes in _FORMATS_WITH_ROW_SCALES:
            return Format(name, self.block_size)
        even_width = self.shape[-1] + self.shape[-1] % 2
        return Format(name, math.gcd(_LONGEST_BLOCK, even_width))

    def read_part(self, role: str, quantizer: Quantizer, at: At, index: Index) -> Array:
        if role == "codes":
            return self._padded_codes(at, *index)
        if role == "scale_table":
            return self.read_scale_table(at)[index]
        if role == "groups":
            return self._groups()[index]
        rows, blocks = index
        by_block = self.read_scales(at, rows) if role == "scales" else self.read_zero_points(at, rows)
        numbers = np.arange(blocks.start, blocks.stop)
        if "groups" not in quantizer.extra_arrays and self.block_size is not None:
            numbers = numbers * (quantizer.block_size or 0) // self.block_size
        # The last one also serves a whole row, and the blocks that no column's group names.
        return by_block[:, np.minimum(numbers, by_block.shape[1] - 1)]

    def _padded_codes(self, at: At, rows: slice, stored: slice) -> Array:
        codes_per_byte = 2 if self.codes in _FOUR_BIT_FORMATS else 1
        start = stored.start * codes_per_byte
        stop = stored.stop * codes_per_byte
        width = self.shape[-1]
        codes = self.read_codes(at, rows, slice(min(start, width), min(stop, width)))
        if missing := stop - start - codes.shape[1]:
            codes = np.pad(codes, ((0, 0), (0, missing)))
        if codes_per_byte == 1:
            return codes
        nibbles = (codes + 8).view(np.uint8) if codes.dtype == np.int8 else codes
        return nibbles[:, 0::2] << 4 | nibbles[:, 1::2]

    def _groups(self) -> Array:
        if self.groups_key is not None:
            return self.files.read(self.groups_key).astype(np.int32)
        width = self.shape[-1]
        return np.arange(width, dtype=np.int32) // (self.block_size or width)


def integer_format(bits: int) -> str:
    """The narrowest of our formats with zero points that holds integers of this width."""
    return "int4-zp" if bits <= 4 else "int8-zp"


def find_tile(shape: tuple[int, ...], grid: tuple[int, ...], declared: Iterable[Tile]) -> Tile:
    """The tile for which a matrix has this grid of scales.

    The shapes alone cannot tell it where the last tile is not full, so the config's are tried first.
    """
    for tile in declared:
        if tuple(map(count_blocks, shape[-2:], tile)) == grid:
            return tile
    sides = []
    for size, count in zip(shape[-2:], grid, strict=True):
        if not count or size % count:
            raise ValueError(f"{grid} scales fit neither its shape {shape} nor the blocks in the config")
        sides.append(None if count == 1 else size // count)
    return sides[0], sides[1]


def activation_order_key(files: TensorFiles, key: str, width: int, block_size: int | None) -> str | None:
    """The name of an array of each column's group, unless it is missing or has the natural order."""
    if key not in files.shapes:
        return None
    groups = files.read(key)
    if groups.shape != (width,):
        raise ValueError(f"{key} has the shape {groups.shape}, and should have {(width,)}")
    is_unset = (groups == -1).all()
    if is_unset or np.array_equal(groups, np.arange(width) // (block_size or width)):
        return None
    if groups.min() < 0 or groups.max() >= count_blocks(width, block_size):
        raise ValueError(f"{key} names a group that has no scale")
    return key
