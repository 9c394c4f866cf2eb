"""Meshwright's own layout, for any of our formats. `config["recorded"]` is the [quant] in meshwright.json.

The codes of a weight W are one column under that name itself, so that a reader which does not know the format fails on
their shape. `W.shape` is (..., out, in), and each other part has its role after W's name, as `W.scales` has.
"""

import json
import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from meshwright import Plan, QuantizedArray
from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright.linear import quantized_parameters
from meshwright.state_map import Index
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized.stored_weight import (
    At,
    Format,
    StoredWeight,
    check_array,
    checked_scales,
    one_row,
    part_shapes,
    read_at,
)


@dataclass(frozen=True, kw_only=True)
class ColumnWeight(StoredWeight):
    """A weight whose codes are laid out as ours, and stored flat under its `name`. bitsandbytes' are too."""

    name: str

    @abstractmethod
    def read_scales(self, quantizer: Quantizer, at: At) -> tuple[Array, Array | None]:
        """A whole matrix's scales for the quantizer's blocks, and their table if they are stored in one."""

    def read_part(self, role: str, quantizer: Quantizer, at: At, index: Index) -> Array:
        if role == "codes":
            rows, columns = index
            return self._read_codes(at, rows)[:, columns]
        if role in quantizer.extra_arrays:
            return read_at(self.files, f"{self.name}.{role}", at, *index)
        scales, table = self.read_scales(quantizer, at)
        checked_scales(scales if table is None else table)
        if quantizer.has_scale_table != (table is not None):  # The plan adds double quantization, or undoes it.
            scales = QuantizedArray(scales, scales, self.shape[-1], quantizer, table).block_scales()
            scales, table = quantizer.tabulate(scales) if quantizer.has_scale_table else (scales, None)
        by_role: dict[str, Array] = {"scales": scales, "scale_table": table}
        return by_role[role][index]

    def _read_codes(self, at: At, rows: slice) -> Array:
        stored_shape = self.files.shapes[self.name]
        stored_itemsize = self.files.dtypes[self.name].itemsize
        row = one_row(self.quantizer, self.shape[-1])["codes"]
        if math.prod(stored_shape) * stored_itemsize != math.prod(self.shape[:-1]) * row.nbytes:
            raise ValueError(f"its codes of shape {stored_shape} do not fit {self.shape}")
        is_column_of_codes = stored_shape[1:] == (1,) and stored_itemsize == row.itemsize
        if not is_column_of_codes:  # bitsandbytes can keep bytes inside any dtype.
            flat = self.files.read(self.name).reshape(-1)
            return flat.view(row.dtype).reshape(-1, row.size)[rows]
        first_row = int(np.ravel_multi_index((*at, rows.start), self.shape[:-1]))
        span = slice(first_row * row.size, (first_row + rows.stop - rows.start) * row.size)
        return self.files.read(self.name, (span, slice(0, 1))).view(row.dtype).reshape(-1, row.size)


@dataclass(frozen=True, kw_only=True)
class _Weight(ColumnWeight):
    recorded: Quantizer

    @property
    def format(self) -> Format:
        return Format(self.recorded.name, self.recorded.block_size)

    @property
    def quantizer(self) -> Quantizer:
        return self.recorded

    def read_scales(self, quantizer: Quantizer, at: At) -> tuple[Array, Array | None]:
        scales = read_at(self.files, f"{self.name}.scales", at)
        return scales, read_at(self.files, f"{self.name}.scale_table", at) if self.recorded.has_scale_table else None


def obstacle(config: dict[str, Any]) -> None:
    return None


def not_applied(config: dict[str, Any]) -> list[str]:
    return []


def weight_names(files: TensorFiles) -> list[str]:
    names = [key.removesuffix(".shape") for key in files.shapes if key.endswith(".shape")]
    return [name for name in names if name in files.shapes]


def open_weight(files: TensorFiles, config: dict[str, Any], name: str) -> StoredWeight:
    if not config["recorded"]:
        raise ValueError("meshwright.json, which says its format, is missing")
    quantizer = _parsed(json.dumps(config["recorded"]))
    shape = tuple(files.read(f"{name}.shape").tolist())
    roles = [role for role in quantized_parameters(quantizer) if role != "codes"]
    shapes = part_shapes(quantizer, shape)
    for role in roles:
        check_array(files, f"{name}.{role}", shapes[role])
    keys = (name, *(f"{name}.{ending}" for ending in ("shape", *roles)))
    return _Weight(files=files, keys=keys, shape=shape, name=name, recorded=quantizer)


@cache
def _parsed(section: str) -> Quantizer:
    quantizer: Quantizer = Plan(quant=json.loads(section)).quant
    return quantizer
