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
from meshwright.state_map import Index, whole
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized import STATE, family


@dataclass(frozen=True)
class _Matrix:
    """`shape` is (out, in). `state` is that of bitsandbytes' 4 bits, whose blocks run on from row to row."""

    format: str
    shape: tuple[int, ...]
    state: dict[str, Any] | None = None
    transposed: bool = False


class QuantizedFiles(TensorFiles):
    """`quantizer` is the format of all the `matrices`. `recorded` is what meshwright.json says of it."""

    def __init__(self, name: str, stored: TensorFiles, recorded: dict[str, Any] | None) -> None:
        self.name = name
        self._stored = stored
        with self._explaining("its quantized weights"):
            self.matrices = dict(self._find(recorded))
        if not self.matrices:
            raise UsageError(f"The config of {name} says that it is quantized, but none of its weights is. Correct it.")
        if len(formats := sorted({matrix.format for matrix in self.matrices.values()})) > 1:
            raise UsageError(
                f"{name} mixes the formats {listing(formats)}, and only one loads. Name the original model."
            )
        self.quantizer: Quantizer = Plan(quant=self._section(formats[0], recorded)).quant
        owned = {key for key in stored.shapes if self._owner(key) in self.matrices}
        self.shapes = {key: shape for key, shape in stored.shapes.items() if key not in owned}
        self.dtypes = {key: stored.dtypes[key] for key in self.shapes} | dict.fromkeys(self.matrices, np.dtype("f4"))
        self.shapes |= {key: matrix.shape for key, matrix in self.matrices.items()}
        with self._explaining(first := next(iter(self.matrices))):
            levels = stored.read(f"{first}.quant_map") if self.matrices[first].state else None
            if levels is not None and not np.allclose(levels, four_bit_levels(self.quantizer.name), rtol=0, atol=1e-4):
                raise ValueError(f"its levels are not those of {formats[0]}")

    def transpose(self, name: str) -> None:
        """The dense tensor would be (in, out), as GPT-2's are."""
        self.matrices[name] = matrix = replace(self.matrices[name], transposed=True)
        self.shapes[name] = matrix.shape[::-1]

    def read(self, name: str, index: Index | None = None) -> Array:
        if (matrix := self.matrices.get(name)) is None:
            return self._stored.read(name, index)
        rows, columns = (index or whole(self.shapes[name]))[:: -1 if matrix.transposed else 1]
        scales, table = self.scales(name)
        dense = QuantizedArray(
            self.codes(name, rows), scales[rows], matrix.shape[1], self.quantizer, table
        ).dequantize()
        return dense[:, columns].T if matrix.transposed else dense[:, columns]

    def codes(self, name: str, rows: slice) -> Array:
        matrix = self.matrices[name]
        shape = self._stored.shapes[name]
        size = self._stored.dtypes[name].itemsize
        sample = self.quantizer.quantize(np.zeros((1, matrix.shape[1]), np.float32))[0]
        with self._explaining(name):
            if math.prod(shape) * size != matrix.shape[0] * sample.nbytes:
                raise ValueError(f"its codes of shape {shape} do not fit {matrix.shape}")
            if shape[1:] != (1,) or size != sample.itemsize:  # bitsandbytes can keep bytes inside any dtype.
                return self._stored.read(name).reshape(-1).view(sample.dtype).reshape(-1, sample.size)[rows]
            column = self._stored.read(name, (slice(rows.start * sample.size, rows.stop * sample.size), slice(0, 1)))
            return column.view(sample.dtype).reshape(-1, sample.size)

    def scales(self, name: str) -> tuple[Array, Array | None]:
        """Those of the whole matrix, and their table if the format has one."""
        matrix = self.matrices[name]
        read = self._stored.read
        has_table = self.quantizer.has_scale_table
        with self._explaining(name):
            if matrix.state is not None:
                scales, table = self._absmax(name, matrix.state)
                each = self.quantizer.block_size or 1
                scales = np.repeat(scales, matrix.state["blocksize"] // each)[: math.prod(matrix.shape) // each]
            elif f"{name}.scales" in self._stored.shapes:
                scales = read(f"{name}.scales")
                table = read(f"{name}.scale_table") if has_table else None
            else:
                scales = read(name.removesuffix("weight") + "SCB").astype(np.float32) * (1 / 127)
                table = None
            if not np.isfinite(scales if table is None else table).all():
                raise ValueError("its scales hold NaN or infinity")
            return scales.reshape(matrix.shape[0], -(-matrix.shape[1] // (self.quantizer.block_size or 2**62))), table

    def fingerprint(self) -> str:
        return self._stored.fingerprint()

    def digest(self, peers: ProcessGroup) -> str:
        return self._stored.digest(peers)

    def _absmax(self, name: str, state: dict[str, Any]) -> tuple[Array, Array | None]:
        absmax = self._stored.read(f"{name}.absmax")
        if "nested_blocksize" not in state:
            return absmax.astype(np.float32), None
        table = self._stored.read(f"{name}.nested_quant_map").astype(np.float32)
        if self.quantizer.has_scale_table:  # We wrote it, with factors of 1 and no offset.
            return absmax, table
        factors = np.repeat(self._stored.read(f"{name}.nested_absmax").astype(np.float32), state["nested_blocksize"])
        return table[absmax] * factors[: absmax.size] + np.float32(state["nested_offset"]), None

    def _find(self, recorded: dict[str, Any] | None) -> Iterator[tuple[str, _Matrix]]:
        stored = self._stored
        for key in stored.shapes:
            if STATE in key:
                state = json.loads(stored.read(key).tobytes())
                out, width = state["shape"]
                yield self._owner(key), _Matrix(state["quant_type"], (out, width), state)
            elif key.endswith(".weight.shape") and recorded:
                yield self._owner(key), _Matrix(family(recorded["name"]), tuple(stored.read(key).tolist()))
            elif key.endswith(".SCB"):
                if (order := key.removesuffix("SCB") + "weight_format") in stored.shapes and stored.read(order):
                    raise ValueError("its int8 weights are tiled for one kind of GPU, as old bitsandbytes did")
                yield self._owner(key), _Matrix("int8", stored.shapes[self._owner(key)])

    def _section(self, name: str, recorded: dict[str, Any] | None) -> dict[str, Any]:
        """bitsandbytes' blocks are cut into the largest equal parts that never cross a row. No value changes."""
        sizes = [n for m in self.matrices.values() if m.state for n in (m.state["blocksize"], m.shape[1])]
        if math.gcd(*sizes) % 2:
            raise UsageError(f"{self.name} has rows of odd length, which share bytes. Name the original model.")
        section = recorded if recorded and family(recorded.get("name", "")) == name else {"name": name}
        return section | ({"block_size": math.gcd(*sizes)} if sizes else {})

    @staticmethod
    def _owner(key: str) -> str:
        if key.endswith((".SCB", ".weight_format")):
            return f"{key.rpartition('.')[0]}.weight"
        return "".join(key.rpartition(".weight.")[:2]).rstrip(".") or key

    @contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, IndexError) as error:
            why = f"{error} is missing" if isinstance(error, KeyError) else summary(error).partition(": ")[2]
            raise UsageError(f"In {self.name}, {what} cannot be read: {why}. Fetch or quantize it again.") from None
