"""One quantized weight in a model's files, whatever wrote it."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from meshwright import Plan, quantize
from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright.state_map import Index
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized import format_family

#: A position in a stack of experts. It is empty for a plain matrix.
At = tuple[int, ...]


class UnsupportedError(Exception):
    """The files are whole, but have something that is not read. The message completes "It has ..."."""


class Format(NamedTuple):
    """A quantizer's name and block size."""

    name: str
    block_size: int | None


@dataclass(frozen=True, kw_only=True)
class StoredWeight(ABC):
    """Reads a weight as the arrays of one of our quantizers, with no change to any value.

    Attributes:
        files: The arrays as they are stored.
        keys: The names of those that make up this weight.
        shape: (..., out, in).
        transposed: Whether the dense tensor would be (..., in, out).
    """

    files: TensorFiles
    keys: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool = False

    @property
    @abstractmethod
    def format(self) -> Format:
        """The most compact format that holds it."""

    @abstractmethod
    def read_part(self, role: str, quantizer: Quantizer, at: At, index: Index) -> Array:
        """A slice of one matrix's codes, scales or other array, for a quantizer that it `fits`."""

    def fits(self, quantizer: Quantizer) -> bool:
        """Whether a quantizer can hold it exactly. One block may become several with the same scale."""
        name, block_size = self.format
        if format_family(quantizer.name) not in (format_family(name), in_activation_order(name)):
            return False
        return block_size is None or (quantizer.block_size is not None and block_size % quantizer.block_size == 0)

    def oriented(self, *, transposed: bool) -> Self:
        """The weight, now that the model has said whether its dense tensor is (..., in, out)."""
        return replace(self, transposed=transposed)

    @property
    def quantizer(self) -> Quantizer:
        return _quantizer_of(self.format)

    @property
    def dense_shape(self) -> tuple[int, ...]:
        return swap_last_axes(self.shape) if self.transposed else self.shape


def in_activation_order(name: str) -> str:
    """The format that holds this one's codes, and also those of GPTQ's `desc_act`. Other names stay as they are."""
    return name.replace("-zp", "-actorder")


def swap_last_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


@cache
def _quantizer_of(weight_format: Format) -> Quantizer:
    quantizer: Quantizer = Plan(quant=weight_format._asdict()).quant
    return quantizer


@cache
def one_row(quantizer: Quantizer, in_features: int) -> dict[str, Array]:
    """The parts of a weight of one row, which show each part's dtype and width, and whether it has rows."""
    return quantize(np.zeros((1, in_features), np.float32), quantizer).parts()


def part_shapes(quantizer: Quantizer, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """By role, the shapes of the parts of a weight of (..., out, in)."""
    return {
        role: (*(shape[:-1] if part.ndim == 2 else shape[:-2]), part.shape[-1])
        for role, part in one_row(quantizer, shape[-1]).items()
    }


def read_at(files: TensorFiles, key: str, at: At, *index: slice) -> Array:
    """A slice of one member of a stored stack. The axes after `index` are read whole."""
    rest = files.shapes[key][len(at) + len(index) :]
    box = (*(slice(i, i + 1) for i in at), *index, *(slice(0, size) for size in rest))
    return files.read(key, box)[(0,) * len(at)]


def check_array(files: TensorFiles, key: str, shape: tuple[int, ...], dtype: str | None = None) -> None:
    if files.shapes[key] != shape:
        raise ValueError(f"{key} has the shape {files.shapes[key]}, and should have {shape}")
    if dtype is not None and files.dtypes[key].name != dtype:
        raise ValueError(f"{key} is {files.dtypes[key].name}, and should be {dtype}")


def checked_scales(scales: Array) -> Array:
    scales = scales.astype(np.float32)
    if not np.isfinite(scales).all():
        raise ValueError("its scales hold NaN or infinity")
    return scales


def count_blocks(size: int, block_size: int | None) -> int:
    return math.ceil(size / block_size) if block_size else 1
