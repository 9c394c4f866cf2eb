"""Reads and writes safetensors files as NumPy arrays, one tensor at a time."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from meshwright import MeshwrightError, UsageError
from meshwright.arrays import Array
from meshwright.files.safetensors_format import CODES, Specs, header
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Index, full_index
from meshwright_layers.hf.files.source import INDEX, WEIGHTS, write_json

_DTYPES = {code: dtype for dtype, code in CODES.items()} | {"F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu)}
_SHARD_BYTES = 5 * 10**9
_VALUES_DIGESTED_AT_ONCE = 2**24


class TensorFiles:
    """The tensors of some safetensors files. Opening reads only the headers.

    Args:
        paths: The files.
        may_be_fp8: Whether they may have 8-bit floats, which mean nothing without their scales.
    """

    def __init__(self, paths: Iterable[Path], *, may_be_fp8: bool = False) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self._places: dict[str, tuple[Path, int]] = {}
        for path in paths:
            entries, start = _read_header(path)
            for name, entry in sorted(entries.items()):
                dtype = _DTYPES.get(entry["dtype"])
                if dtype is None or (is_eight_bit_float(dtype) and not may_be_fp8):
                    raise UsageError(f"{path} stores {name} as {entry['dtype']}. Use the unquantized model.")
                self.shapes[name] = tuple(entry["shape"])
                self.dtypes[name] = dtype
                self._places[name] = path, start + entry["data_offsets"][0]

    def read(self, name: str, index: Index | None = None) -> Array:
        """A tensor, or only a slice of it."""
        shape = self.shapes[name]
        dtype = self.dtypes[name]
        path, offset = self._places[name]
        if not math.prod(shape):
            return np.empty(shape, dtype)[index or ...]
        # The library's NumPy reader has no FP8, and parses the header at each opening. The file is mapped anew each
        # time, so that the pages read do not add up in the process's memory.
        with _explaining_errors(path):
            data = np.memmap(path, np.uint8, "r", offset, math.prod(shape) * dtype.itemsize)
        return np.array(data.view(dtype).reshape(shape)[index or ...], order="C")

    def fingerprint(self) -> str:
        """A digest of every tensor's name, shape and first values. It tells models apart, and reads little."""
        digest = hashlib.sha256()
        for name, shape in sorted(self.shapes.items()):
            has_rows = len(shape) > 1 and all(shape)
            sample = self.read(name, full_index((1, *shape[1:])) if has_rows else None)
            digest.update(f"{name}{shape}".encode())
            digest.update(sample.ravel()[:1024].astype("<f4").tobytes())
        return digest.hexdigest()

    def digest(self, group: ProcessGroup) -> str:
        """A digest of every value, however the tensors are sharded over files. Each process reads a share."""
        chunks = [(name, index) for name, shape in sorted(self.shapes.items()) for index in _row_chunks(shape)]
        total = 0
        for name, index in chunks[group.rank :: group.size]:
            first_row = index[0].start if index else 0
            digest = hashlib.sha256(f"{name} {self.shapes[name]} {first_row}".encode())
            digest.update(np.ascontiguousarray(self.read(name, index)).reshape(-1).view(np.uint8).data)
            total += int.from_bytes(digest.digest()[:8], "little")
        return f"{sum(group.exchange(total)) % 2**64:016x}"


def _row_chunks(shape: tuple[int, ...]) -> list[Index | None]:
    """Slices of whole rows that cover a tensor. A scalar or an empty tensor is one chunk, None."""
    if not shape or not all(shape):
        return [None]
    rows, *row_shape = shape
    step = max(1, _VALUES_DIGESTED_AT_ONCE // math.prod(row_shape))
    return [(slice(start, min(start + step, rows)), *full_index(row_shape)) for start in range(0, rows, step)]


def as_finite(name: str, value: Array, dtype: str) -> Array:
    """A weight in the dtype in which it will be written, if it is finite there."""
    with np.errstate(over="ignore"):
        cast = value.astype(dtype, copy=False)
    if np.isfinite(cast).all():
        return cast
    if np.isfinite(value).all():
        raise UsageError(f"{name} has values too large for {dtype}. Choose another dtype.")
    raise MeshwrightError(f"{name} is not finite, so the model is not saved. Lower optimizer.lr.")


def is_eight_bit_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith("float8")


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and where the data begin. The library checks that the entries fit the file."""
    with _explaining_errors(path), safe_open(path, framework="numpy"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    return entries, 8 + length


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError, ValueError) as error:
        raise UsageError(f"{path} is not a whole safetensors file ({error}). Fetch or save it again.") from None


def write_tensors(path: Path, specs: Specs, value_of: Callable[[str], Array]) -> None:
    """Write one safetensors file, asking for the values one at a time, in the order of `specs`."""
    names = sorted(specs, key=lambda name: -specs[name][1].itemsize)  # Widest first, which keeps every tensor aligned.
    with path.open("wb") as file:
        header_size = file.write(header({name: specs[name] for name in names}))
        sizes = [_bytes_of(specs, name) for name in names]
        offsets = dict(zip(names, accumulate(sizes, initial=header_size), strict=False))
        for name, (shape, dtype) in specs.items():
            file.seek(offsets[name])
            file.write(np.ascontiguousarray(value_of(name), dtype).reshape(math.prod(shape)).view(np.uint8).data)


def write_weights(
    folder: Path, specs: Specs, value_of: Callable[[str], Array], shard_bytes: int = _SHARD_BYTES
) -> None:
    """Write a model's weights as transformers does: one file, or several shards and their index."""
    shards = _split_into_shards(specs, shard_bytes)
    if len(shards) == 1:
        write_tensors(folder / WEIGHTS, specs, value_of)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors(folder / file, {name: specs[name] for name in names}, value_of)
        weight_map |= dict.fromkeys(names, file)
    write_json(folder / INDEX, {"metadata": {"total_size": total_bytes(specs)}, "weight_map": weight_map})


def total_bytes(specs: Specs) -> int:
    return sum(_bytes_of(specs, name) for name in specs)


def _bytes_of(specs: Specs, name: str) -> int:
    shape, dtype = specs[name]
    return math.prod(shape) * dtype.itemsize


def _split_into_shards(specs: Specs, shard_bytes: int) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    used = 0
    for name in specs:
        size = _bytes_of(specs, name)
        describes_quantized_weight = ".weight." in name  # So it stays in that weight's file.
        if shards[-1] and used + size > shard_bytes and not describes_quantized_weight:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    return shards
