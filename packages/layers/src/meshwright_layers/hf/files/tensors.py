"""Reads and writes safetensors files as NumPy arrays, one tensor at a time."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from meshwright import MeshwrightError, UsageError
from meshwright.arrays import Array
from meshwright.files.safetensors_format import CODES, Specs, header
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Index, whole
from meshwright_layers.hf.files.source import INDEX, WEIGHTS, write_json

# The library's NumPy reader cannot slice fp8.
_DTYPES = {code: dtype for dtype, code in CODES.items() if not code.startswith("F8")}
_SHARD_BYTES = 5 * 10**9
_DIGESTED_AT_ONCE = 2**24


class TensorFiles:
    """The tensors of some files. Opening reads only the headers."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    view = file.get_slice(name)
                    if view.get_dtype() not in _DTYPES:
                        raise UsageError(f"{path} stores {name} as {view.get_dtype()}. Use the unquantized model.")
                    self.shapes[name], self.dtypes[name] = tuple(view.get_shape()), _DTYPES[view.get_dtype()]
                    self._paths[name] = path

    def read(self, name: str, index: Index | None = None) -> Array:
        """A tensor, or only that box of it."""
        # Mapped anew each time, so that the pages read do not add up in the process's memory.
        with _opened(self._paths[name]) as file:
            return file.get_tensor(name) if index in (None, whole(self.shapes[name])) else file.get_slice(name)[index]

    def fingerprint(self) -> str:
        """A digest of every tensor's name, shape and first values. It tells models apart, and reads little."""
        digest = hashlib.sha256()
        for name, shape in sorted(self.shapes.items()):
            with _opened(self._paths[name]) as file:
                sample = file.get_slice(name)[:1] if len(shape) > 1 and all(shape) else file.get_tensor(name)
            digest.update(f"{name}{shape}".encode() + sample.ravel()[:1024].astype("<f4").tobytes())
        return digest.hexdigest()

    def digest(self, peers: ProcessGroup) -> str:
        """A digest of every value, however the tensors are spread over files. Each process reads a share."""
        total = 0
        boxes = list[tuple[str, Index | None]]()
        for name, shape in sorted(self.shapes.items()):
            rows = max(1, _DIGESTED_AT_ONCE // max(1, math.prod(shape[1:])))
            starts = range(0, shape[0], rows) if shape and all(shape) else ()
            boxes += [(name, (slice(at, min(at + rows, shape[0])), *whole(shape[1:]))) for at in starts]
            boxes += [(name, None)] * (not starts)
        for name, index in boxes[peers.rank :: peers.size]:
            digest = hashlib.sha256(f"{name} {self.shapes[name]} {index[0].start if index else 0}".encode())
            digest.update(np.ascontiguousarray(self.read(name, index)).reshape(-1).view(np.uint8).data)
            total += int.from_bytes(digest.digest()[:8], "little")
        return f"{sum(peers.exchange(total)) % 2**64:016x}"


def as_finite(name: str, value: Array, dtype: str) -> Array:
    """A weight in the dtype in which it will be written, if it is finite there."""
    with np.errstate(over="ignore"):
        narrow = value.astype(dtype, copy=False)
    if np.isfinite(narrow).all():
        return narrow
    if np.isfinite(value).all():
        raise UsageError(f"{name} has values too large for {dtype}. Choose another dtype.")
    raise MeshwrightError(f"{name} is not finite, so the model is not saved. Lower optimizer.lr.")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UsageError(f"{path} is not a whole safetensors file ({error}). Fetch or save it again.") from None


def write_tensors(path: Path, specs: Specs, value: Callable[[str], Array]) -> None:
    """Write one file, asking for the values one at a time, in the order of `specs`."""
    names = sorted(specs, key=lambda name: -specs[name][1].itemsize)  # Which keeps every tensor aligned.
    with path.open("wb") as file:
        start = file.write(header({name: specs[name] for name in names}))
        starts = dict(zip(names, accumulate((_size(specs, name) for name in names), initial=start), strict=False))
        for name, (shape, dtype) in specs.items():
            file.seek(starts[name])
            file.write(np.ascontiguousarray(value(name), dtype).reshape(math.prod(shape)).view(np.uint8).data)


def write_weights(folder: Path, specs: Specs, value: Callable[[str], Array], shard_bytes: int = _SHARD_BYTES) -> None:
    """Write a model's weights as transformers does: one file, or several and their index."""
    shards: list[list[str]] = [[]]
    used = 0
    for name in specs:
        # What describes a quantized weight stays in its file.
        if shards[-1] and used + _size(specs, name) > shard_bytes and ".weight." not in name:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += _size(specs, name)
    files = (
        [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))] if shards[1:] else [WEIGHTS]
    )
    for file, names in zip(files, shards, strict=True):
        write_tensors(folder / file, {name: specs[name] for name in names}, value)
    if shards[1:]:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        total = sum(_size(specs, name) for name in specs)
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _size(specs: Specs, name: str) -> int:
    return math.prod(specs[name][0]) * specs[name][1].itemsize
