"""Reads files with quantized weights: as codes and scales, or as the dense tensors that those stand for."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from meshwright import Plan, QuantizedArray, UsageError
from meshwright.arrays import Array
from meshwright.errors import listing, summary
from meshwright.interfaces import Quantizer
from meshwright.quantized import four_bit_levels
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Index, full_index
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized import QUANT_STATE, format_family


@dataclass(frozen=True)
class _Matrix:
    """A quantized weight in the files.

    Attributes:
        format: The name of its format's family.
        shape: (out, in).
        state: bitsandbytes' `quant_state`, for its 4-bit formats, whose blocks run on from row to row.
        transposed: Whether the dense tensor would be (in, out).
    """

    format: str
    shape: tuple[int, ...]
    state: dict[str, Any] | None = None
    transposed: bool = False


class QuantizedFiles(TensorFiles):
    """Files with quantized weights, which `read` dequantizes.

    Args:
        name: What errors call the model.
        stored: The files' arrays, as they are stored.
        recorded: The [quant] section in the model's meshwright.json.

    Attributes:
        matrices: The quantized weights, by name.
        quantizer: The format that all of those have.
    """

    def __init__(self, name: str, stored: TensorFiles, recorded: dict[str, Any] | None) -> None:
        self.name = name
        self._stored = stored
        with self._explaining_errors("its quantized weights"):
            self.matrices = dict(self._find_matrices(recorded))
        format_name = self._only_format()
        self.quantizer: Quantizer = Plan(quant=self._quant_section(format_name, recorded)).quant
        dense_names = [key for key in stored.shapes if _weight_of(key) not in self.matrices]
        self.shapes = {key: stored.shapes[key] for key in dense_names}
        self.shapes |= {key: matrix.shape for key, matrix in self.matrices.items()}
        self.dtypes = {key: stored.dtypes[key] for key in dense_names}
        self.dtypes |= dict.fromkeys(self.matrices, np.dtype(np.float32))
        self._check_levels(format_name)

    def transpose(self, name: str) -> None:
        """Note that the dense tensor would be (in, out), as GPT-2's are."""
        matrix = self.matrices[name]
        self.matrices[name] = replace(matrix, transposed=True)
        self.shapes[name] = matrix.shape[::-1]

    def read(self, name: str, index: Index | None = None) -> Array:
        matrix = self.matrices.get(name)
        if matrix is None:
            return self._stored.read(name, index)
        rows, columns = index or full_index(self.shapes[name])
        if matrix.transposed:
            rows, columns = columns, rows
        scales, scale_table = self.scales(name)
        weight = QuantizedArray(self.codes(name, rows), scales[rows], matrix.shape[1], self.quantizer, scale_table)
        dense = weight.dequantize()[:, columns]
        return dense.T if matrix.transposed else dense

    def codes(self, name: str, rows: slice) -> Array:
        """The codes of some rows of a matrix."""
        matrix = self.matrices[name]
        stored_shape = self._stored.shapes[name]
        stored_itemsize = self._stored.dtypes[name].itemsize
        one_row = self.quantizer.quantize(np.zeros((1, matrix.shape[1]), np.float32))[0]
        with self._explaining_errors(name):
            if math.prod(stored_shape) * stored_itemsize != matrix.shape[0] * one_row.nbytes:
                raise ValueError(f"its codes of shape {stored_shape} do not fit {matrix.shape}")
            is_column_of_codes = stored_shape[1:] == (1,) and stored_itemsize == one_row.itemsize
            if not is_column_of_codes:  # bitsandbytes can keep bytes inside any dtype.
                flat = self._stored.read(name).reshape(-1)
                return flat.view(one_row.dtype).reshape(-1, one_row.size)[rows]
            span = slice(rows.start * one_row.size, rows.stop * one_row.size)
            column = self._stored.read(name, (span, slice(0, 1)))
            return column.view(one_row.dtype).reshape(-1, one_row.size)

    def scales(self, name: str) -> tuple[Array, Array | None]:
        """The scales of a whole matrix, and their table if the format has one."""
        matrix = self.matrices[name]
        block_size = self.quantizer.block_size
        with self._explaining_errors(name):
            if matrix.state is not None:
                scales, table = self._absmax(name, matrix.state)
                scales = np.repeat(scales, matrix.state["blocksize"] // (block_size or 1))
                scales = scales[: math.prod(matrix.shape) // (block_size or 1)]
            elif f"{name}.scales" in self._stored.shapes:
                scales = self._stored.read(f"{name}.scales")
                table = self._stored.read(f"{name}.scale_table") if self.quantizer.has_scale_table else None
            else:  # bitsandbytes' int8.
                scales = self._stored.read(name.removesuffix("weight") + "SCB").astype(np.float32) * (1 / 127)
                table = None
            if not np.isfinite(scales if table is None else table).all():
                raise ValueError("its scales hold NaN or infinity")
            blocks_per_row = math.ceil(matrix.shape[1] / block_size) if block_size else 1
            return scales.reshape(matrix.shape[0], blocks_per_row), table

    def fingerprint(self) -> str:
        return self._stored.fingerprint()

    def digest(self, group: ProcessGroup) -> str:
        return self._stored.digest(group)

    def _absmax(self, name: str, state: dict[str, Any]) -> tuple[Array, Array | None]:
        """bitsandbytes' scales, one for each of its blocks, and their table if they stay quantized."""
        absmax = self._stored.read(f"{name}.absmax")
        if "nested_blocksize" not in state:
            return absmax.astype(np.float32), None
        table = self._stored.read(f"{name}.nested_quant_map").astype(np.float32)
        if self.quantizer.has_scale_table:  # We wrote it, with factors of 1 and no offset.
            return absmax, table
        factors = self._stored.read(f"{name}.nested_absmax").astype(np.float32)
        factors = np.repeat(factors, state["nested_blocksize"])
        return table[absmax] * factors[: absmax.size] + np.float32(state["nested_offset"]), None

    def _find_matrices(self, recorded: dict[str, Any] | None) -> Iterator[tuple[str, _Matrix]]:
        stored = self._stored
        for key in stored.shapes:
            name = _weight_of(key)
            if QUANT_STATE in key:
                state = json.loads(stored.read(key).tobytes())
                out_features, in_features = state["shape"]
                yield name, _Matrix(state["quant_type"], (out_features, in_features), state)
            elif key.endswith(".weight.shape") and recorded:
                yield name, _Matrix(format_family(recorded["name"]), tuple(stored.read(key).tolist()))
            elif key.endswith(".SCB"):
                tiling_key = key.removesuffix("SCB") + "weight_format"
                if tiling_key in stored.shapes and stored.read(tiling_key):
                    raise ValueError("its int8 weights are tiled for one kind of GPU, as old bitsandbytes did")
                yield name, _Matrix("int8", stored.shapes[name])

    def _only_format(self) -> str:
        formats = sorted({matrix.format for matrix in self.matrices.values()})
        if not formats:
            raise UsageError(
                f"The config of {self.name} says that it is quantized, but none of its weights is. Correct it."
            )
        if len(formats) > 1:
            raise UsageError(
                f"{self.name} mixes the formats {listing(formats)}, and only one loads. Name the original model."
            )
        return formats[0]

    def _quant_section(self, format_name: str, recorded: dict[str, Any] | None) -> dict[str, Any]:
        """bitsandbytes' blocks are cut into the largest equal parts that never cross a row. No value changes."""
        sizes = []
        for matrix in self.matrices.values():
            if matrix.state:
                sizes += [matrix.state["blocksize"], matrix.shape[1]]
        block_size = math.gcd(*sizes)
        if block_size % 2:
            raise UsageError(f"{self.name} has rows of odd length, which share bytes. Name the original model.")
        section: dict[str, Any] = {"name": format_name}
        if recorded and format_family(recorded.get("name", "")) == format_name:
            section = dict(recorded)
        if sizes:
            section["block_size"] = block_size
        return section

    def _check_levels(self, format_name: str) -> None:
        """bitsandbytes stores the 16 levels of its 4-bit codes. They must be ours."""
        name, matrix = next(iter(self.matrices.items()))
        if not matrix.state:
            return
        with self._explaining_errors(name):
            levels = self._stored.read(f"{name}.quant_map")
            if not np.allclose(levels, four_bit_levels(self.quantizer.name), rtol=0, atol=1e-4):
                raise ValueError(f"its levels are not those of {format_name}")

    @contextmanager
    def _explaining_errors(self, subject: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, IndexError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else summary(error).partition(": ")[2]
            raise UsageError(
                f"In {self.name}, {subject} cannot be read: {reason}. Fetch or quantize it again."
            ) from None


def _weight_of(key: str) -> str:
    """The name of the weight that a stored array belongs to. Any other array has its own name.

    >>> _weight_of("mlp.weight.absmax"), _weight_of("mlp.SCB"), _weight_of("mlp.bias")
    ('mlp.weight', 'mlp.weight', 'mlp.bias')
    """
    if key.endswith((".SCB", ".weight_format")):
        return f"{key.rpartition('.')[0]}.weight"
    layer, separator, _ = key.rpartition(".weight.")
    return f"{layer}.weight" if separator else key
