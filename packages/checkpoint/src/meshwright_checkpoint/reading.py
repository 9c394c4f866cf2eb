"""Reads the boxes that are asked for from a step's files, and verifies every block that it touches."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.errors import suggest
from meshwright.interfaces import Storage
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Index, extent, whole, within
from meshwright_checkpoint import manifest
from meshwright_checkpoint.arrays import as_bytes, copy, empty
from meshwright_checkpoint.errors import DamageError
from meshwright_checkpoint.folder import Listing, step_folder
from meshwright_checkpoint.manifest import BLOCK, DIGITS, DTYPES, File, Piece, Tensor, checksum
from meshwright_checkpoint.storage import reaching
from meshwright_checkpoint.threads import run_all

# About how many bytes one task reads.
_SPAN = 32 * BLOCK
_THREADS = 8
_Task = Callable[[], None]


@dataclass(frozen=True)
class Request:
    """`into[...] = tensor[index]`. A `trial` only verifies what that would read."""

    name: str
    index: Index
    into: Array
    trial: bool = False


class Saved:
    """One step of a checkpoint. Opening it checks its manifest, and that its files are there at their sizes."""

    def __init__(self, storage: Storage, listing: Listing) -> None:
        self._storage = storage
        self._folder = step_folder(listing.step)
        self.step = listing.step
        self.location = f"{storage.location}/{self._folder}"
        self.is_cached = storage.is_cached
        with self._reaching(manifest.NAME) as name:
            data = storage.read(name)
        self.manifest = manifest.decode(data, self._path(manifest.NAME))
        if self.manifest.step != self.step:
            raise self.invalid(f"it is of step {self.manifest.step}")
        for file in self.manifest.files:
            if (size := listing.sizes.get(file.name)) != file.size:
                found = "is missing" if size is None else f"has {size:,} bytes, not {file.size:,}"
                raise DamageError(f"{self._path(file.name)} {found}")

    @property
    def metrics(self) -> dict[str, float]:
        return self.manifest.metrics

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor, by name."""
        return {name: tensor.shape for name, tensor in self.manifest.tensors.items()}

    def read(self, name: str, index: Index | None = None) -> Array:
        """A tensor in NumPy, or the box of it that slices with no step give."""
        if (tensor := self.manifest.tensors.get(name)) is None:
            raise UsageError(f"{self.location} has no tensor {name}. {suggest(name, self.manifest.tensors)}")
        given = (*(index or ()), *whole(tensor.shape)[len(index or ()) :])
        if len(given) > len(tensor.shape) or any(not isinstance(x, slice) or x.step not in (None, 1) for x in given):
            raise UsageError(f"{name} has shape {tensor.shape}. Give at most one slice for each axis, with no step.")
        bounds = [part.indices(size)[:2] for part, size in zip(given, tensor.shape, strict=True)]
        box = tuple(slice(start, max(start, stop)) for start, stop in bounds)
        self.read_all([Request(name, box, result := empty(extent(box), DTYPES[tensor.dtype]))])
        return result

    def verify(self) -> None:
        """Read every byte, and raise DamageError if one is wrong."""
        self.check_headers(ProcessGroup())
        tasks: list[_Task] = []
        for tensor in self.manifest.tensors.values():
            for piece in tensor.pieces:
                tasks += self._run_tasks(tensor, piece, 0, tensor.bytes_of(piece), None)
        run_all(tasks, _THREADS)

    def check_headers(self, peers: ProcessGroup) -> None:
        """This process's share of them. Only other readers need them."""

        def check(file: File) -> None:
            with self._reaching(file.name) as name, self._storage.open(name, 0, file.header_size) as stream:
                header = stream.read(file.header_size)
            if checksum(header) != file.header_checksum:
                raise DamageError(f"The header of {self._path(file.name)} does not match its checksum")

        run_all((partial(check, file) for file in self.manifest.files[peers.rank :: peers.size]), _THREADS)

    def read_all(self, requests: Iterable[Request]) -> None:
        run_all((task for request in requests for task in self._tasks(request)), _THREADS)

    def was_alike(self, path: str) -> bool:
        """Whether every process saved the same as its own part at this path."""
        digests: list[list[Any]] = [[own.get(path)] for own in self.manifest.processes]
        by_rank = {f"{path}@{rank}": digest for rank, digest in enumerate(digests)}
        for name, tensor in self.manifest.tensors.items():
            if name.startswith(f"{path}@"):
                rest = name[len(path) + 1 :].lstrip("0123456789")
                by_rank.get(name.removesuffix(rest), []).append((rest, [piece.checksums for piece in tensor.pieces]))
        return all(digest == digests[0] for digest in digests)

    def invalid(self, why: str) -> DamageError:
        return DamageError(f"{self._path(manifest.NAME)} is not valid: {why}")

    def _tasks(self, request: Request) -> Iterator[_Task]:
        tensor = self.manifest.tensors[request.name]
        if any(part.stop > size for part, size in zip(request.index, tensor.shape, strict=True)):
            raise UsageError(f"In {self.location}, {request.name} is only {tensor.shape}. Build the model as it was.")
        for piece in tensor.pieces:
            pairs = zip(piece.index, request.index, strict=True)
            common = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
            if min(extent(common), default=1) > 0:
                into = request.into[(*within(common, request.index), ...)]
                yield from self._box_tasks(tensor, piece, within(common, piece.index), into, request.trial)

    def _box_tasks(self, tensor: Tensor, piece: Piece, box: Index, into: Array, trial: bool) -> Iterator[_Task]:
        strides = [math.prod(piece.shape[axis + 1 :]) * into.itemsize for axis in range(len(box))]
        start = sum(part.start * stride for part, stride in zip(box, strides, strict=True))
        size = into.itemsize + sum((count - 1) * stride for count, stride in zip(into.shape, strides, strict=True))
        if trial or (size == into.nbytes and into.flags.c_contiguous):  # Straight from the file into its place.
            yield from self._run_tasks(tensor, piece, start, start + size, None if trial else as_bytes(into))
        elif size > _SPAN // 2:
            axis = next(axis for axis, count in enumerate(into.shape) if count > 1)
            rows = max(1, _SPAN // 2 // strides[axis])
            for at in range(0, into.shape[axis], rows):
                part = into[(*[slice(None)] * axis, slice(at, at + rows))]
                first = box[axis].start + at
                inner = (*box[:axis], slice(first, first + part.shape[axis]), *box[axis + 1 :])
                yield from self._box_tasks(tensor, piece, inner, part, trial)
        else:

            def pick() -> None:
                self._read_run(tensor, piece, start, start + size, run := empty((size,), np.dtype(np.uint8)))
                copy(into, np.ndarray(into.shape, into.dtype, run, strides=strides))

            yield pick

    def _run_tasks(self, tensor: Tensor, piece: Piece, start: int, stop: int, into: Array | None) -> Iterator[_Task]:
        for edge in range(start - start % _SPAN, stop, _SPAN):
            first = max(edge, start)
            last = min(edge + _SPAN, stop)
            part = None if into is None else into[first - start : last - start]
            yield partial(self._read_run, tensor, piece, first, last, part)

    def _read_run(self, tensor: Tensor, piece: Piece, start: int, stop: int, into: Array | None) -> None:
        """These bytes of a piece. It goes a block at a time, so that each is hashed from the processor's cache."""
        file = self.manifest.files[piece.file]
        first = start - start % BLOCK
        last = min(stop + -stop % BLOCK, tensor.bytes_of(piece))
        scratch = np.empty(min(BLOCK, last - first), np.uint8)
        with self._reaching(file.name) as name, self._storage.open(name, piece.offset + first, last - first) as stream:
            for at in range(first, last, BLOCK):
                end = min(at + BLOCK, last)
                is_direct = into is not None and start <= at and end <= stop
                block: Array = into[at - start : end - start] if into is not None and is_direct else scratch[: end - at]
                wanted = piece.checksums[at // BLOCK * DIGITS : (at // BLOCK + 1) * DIGITS]
                if stream.readinto(block) != len(block) or checksum(block) != wanted:
                    raise DamageError(
                        f"{self._path(file.name)} does not match its checksum after byte {piece.offset + at}"
                    )
                if into is not None and not is_direct:
                    low = max(at, start)
                    high = min(end, stop)
                    into[low - start : high - start] = block[low - at : high - at]

    @contextmanager
    def _reaching(self, name: str) -> Iterator[str]:
        with reaching(self._storage, path := f"{self._folder}/{name}"):
            try:
                yield path
            except FileNotFoundError:
                raise DamageError(f"{self._path(name)} is missing") from None

    def _path(self, name: str) -> str:
        return f"{self.location}/{name}"
