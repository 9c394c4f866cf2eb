"""Reads boxes of tensors from a step's files, and verifies the checksum of every block that it touches."""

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
from meshwright.files.host_arrays import release_pages
from meshwright.interfaces import Storage
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Index, extent, full_index, relative_index
from meshwright_checkpoint import manifest
from meshwright_checkpoint.arrays import aligned_empty, as_bytes, copy_into, round_up
from meshwright_checkpoint.errors import DamageError
from meshwright_checkpoint.folder import StepFiles, step_folder
from meshwright_checkpoint.manifest import BLOCK_BYTES, DTYPES, File, Piece, Tensor, checksum
from meshwright_checkpoint.storage import reaching
from meshwright_checkpoint.threads import run_in_threads

# About how many bytes one task reads.
_TASK_BYTES = 32 * BLOCK_BYTES
_READ_THREADS = 8
_Task = Callable[[], None]


@dataclass(frozen=True)
class ReadRequest:
    """`out[...] = tensors[name][index]`. With `verify_only`, the bytes are checked and `out` is left alone."""

    name: str
    index: Index
    out: Array
    verify_only: bool = False


class Saved:
    """One saved step. Opening it validates its manifest, and checks that its files are there at their sizes."""

    def __init__(self, storage: Storage, files: StepFiles) -> None:
        self._storage = storage
        self._folder = step_folder(files.step)
        self.step = files.step
        self.location = f"{storage.location}/{self._folder}"
        self.is_cached = storage.is_cached
        with self._accessing(manifest.NAME) as path:
            data = storage.read(path)
        self.manifest = manifest.decode(data, self._location_of(manifest.NAME))
        if self.manifest.step != self.step:
            raise self.invalid_manifest(f"it is of step {self.manifest.step}")
        for file in self.manifest.files:
            size = files.sizes.get(file.name)
            if size != file.size:
                problem = "is missing" if size is None else f"has {size:,} bytes, not {file.size:,}"
                raise DamageError(f"{self._location_of(file.name)} {problem}")

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that were saved with the step."""
        return self.manifest.metrics

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The global shape of every tensor, by name."""
        return {name: tensor.shape for name, tensor in self.manifest.tensors.items()}

    def read(self, name: str, index: Index | None = None) -> Array:
        """Read a tensor, or a box of it, into NumPy.

        Args:
            name: The tensor's name, such as `model/weight`.
            index: A slice with no step for each of the first axes. None reads the whole tensor.
        """
        tensor = self.manifest.tensors.get(name)
        if tensor is None:
            raise UsageError(f"{self.location} has no tensor {name}. {suggest(name, self.manifest.tensors)}")
        box = _normalize_index(name, index or (), tensor.shape)
        result = aligned_empty(extent(box), DTYPES[tensor.dtype])
        self.read_all([ReadRequest(name, box, result)])
        return result

    def verify(self) -> None:
        """Read every byte, and raise DamageError if one is wrong."""
        self.check_headers(ProcessGroup())
        tasks: list[_Task] = []
        for tensor in self.manifest.tensors.values():
            for piece in tensor.pieces:
                tasks += self._range_tasks(tensor, piece, 0, tensor.bytes_of(piece), None)
        run_in_threads(tasks, _READ_THREADS)

    def check_headers(self, process_group: ProcessGroup) -> None:
        """Verify this rank's share of the safetensors headers. Only other programs need them to read the files."""

        def check(file: File) -> None:
            with self._accessing(file.name) as path, self._storage.open(path, 0, file.header_size) as stream:
                header = stream.read(file.header_size)
            if checksum(header) != file.header_checksum:
                raise DamageError(f"The header of {self._location_of(file.name)} does not match its checksum")

        files = self.manifest.files[process_group.rank :: process_group.size]
        run_in_threads((partial(check, file) for file in files), _READ_THREADS)

    def read_all(self, requests: Iterable[ReadRequest]) -> None:
        run_in_threads((task for request in requests for task in self._request_tasks(request)), _READ_THREADS)

    def was_same_on_all_ranks(self, path: str) -> bool:
        """Whether all ranks saved the same per-process state at this path."""
        # For each rank: its node, and then the names and checksums of its tensors, which are `path@RANK/...`.
        contents: list[list[Any]] = [[nodes.get(path)] for nodes in self.manifest.processes]
        by_prefix = {f"{path}@{rank}": content for rank, content in enumerate(contents)}
        for name, tensor in self.manifest.tensors.items():
            if name.startswith(f"{path}@"):
                suffix = name.removeprefix(f"{path}@").lstrip("0123456789")
                checksums = [piece.checksums for piece in tensor.pieces]
                by_prefix.get(name.removesuffix(suffix), []).append((suffix, checksums))
        return all(content == contents[0] for content in contents)

    def invalid_manifest(self, problem: str) -> DamageError:
        return DamageError(f"{self._location_of(manifest.NAME)} is not valid: {problem}")

    def _request_tasks(self, request: ReadRequest) -> Iterator[_Task]:
        tensor = self.manifest.tensors[request.name]
        if any(span.stop > size for span, size in zip(request.index, tensor.shape, strict=True)):
            raise UsageError(f"In {self.location}, {request.name} is only {tensor.shape}. Build the model as it was.")
        for piece in tensor.pieces:
            pairs = zip(piece.index, request.index, strict=True)
            overlap = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
            if min(extent(overlap), default=1) > 0:
                out = request.out[(*relative_index(overlap, request.index), ...)]
                yield from self._box_tasks(
                    tensor, piece, relative_index(overlap, piece.index), out, request.verify_only
                )

    def _box_tasks(self, tensor: Tensor, piece: Piece, box: Index, out: Array, verify_only: bool) -> Iterator[_Task]:
        """Tasks that read a box, given relative to its piece."""
        strides = [math.prod(piece.shape[axis + 1 :]) * out.itemsize for axis in range(len(box))]
        # The bytes of the piece from the box's first element to its last.
        start = sum(span.start * stride for span, stride in zip(box, strides, strict=True))
        size = out.itemsize + sum((count - 1) * stride for count, stride in zip(out.shape, strides, strict=True))
        if verify_only:
            yield from self._range_tasks(tensor, piece, start, start + size, None)
        elif size == out.nbytes and out.flags.c_contiguous:  # Straight from the file into its place.
            yield from self._range_tasks(tensor, piece, start, start + size, as_bytes(out))
        elif size > _TASK_BYTES // 2:
            for smaller_box, smaller_out in _split_box(box, out, strides):
                yield from self._box_tasks(tensor, piece, smaller_box, smaller_out, verify_only)
        else:
            yield partial(self._read_strided, tensor, piece, start, size, strides, out)

    def _read_strided(
        self, tensor: Tensor, piece: Piece, start: int, size: int, strides: list[int], out: Array
    ) -> None:
        buffer = aligned_empty((size,), np.dtype(np.uint8))
        self._read_range(tensor, piece, start, start + size, buffer)
        copy_into(out, np.ndarray(out.shape, out.dtype, buffer, strides=strides))

    def _range_tasks(self, tensor: Tensor, piece: Piece, start: int, stop: int, out: Array | None) -> Iterator[_Task]:
        """Tasks that read a range of a piece's bytes into `out`, or only verify it."""
        for boundary in range(start - start % _TASK_BYTES, stop, _TASK_BYTES):
            task_start = max(boundary, start)
            task_stop = min(boundary + _TASK_BYTES, stop)
            task_out = None if out is None else out[task_start - start : task_stop - start]
            yield partial(self._read_range, tensor, piece, task_start, task_stop, task_out)

    def _read_range(self, tensor: Tensor, piece: Piece, start: int, stop: int, out: Array | None) -> None:
        """Read the blocks that the range touches one at a time, so that each is hashed from the processor's cache."""
        file = self.manifest.files[piece.file]
        aligned_start = start - start % BLOCK_BYTES
        aligned_stop = min(round_up(stop, BLOCK_BYTES), tensor.bytes_of(piece))
        size = aligned_stop - aligned_start
        scratch = np.empty(min(BLOCK_BYTES, size), np.uint8)
        with self._accessing(file.name) as path, self._storage.open(path, piece.offset + aligned_start, size) as stream:

            def read_block(position: int, block: Array) -> None:
                expected = piece.block_checksum(position // BLOCK_BYTES)
                if stream.readinto(block) != len(block) or checksum(block) != expected:
                    location = self._location_of(file.name)
                    raise DamageError(f"{location} does not match its checksum after byte {piece.offset + position}")

            for block_start in range(aligned_start, aligned_stop, BLOCK_BYTES):
                block_stop = min(block_start + BLOCK_BYTES, aligned_stop)
                if out is not None and start <= block_start and block_stop <= stop:
                    read_block(block_start, out[block_start - start : block_stop - start])
                    continue
                read_block(block_start, scratch[: block_stop - block_start])
                if out is not None:  # Only a part of this block is wanted.
                    low = max(block_start, start)
                    high = min(block_stop, stop)
                    out[low - start : high - start] = scratch[low - block_start : high - block_start]
        release_pages()

    @contextmanager
    def _accessing(self, name: str) -> Iterator[str]:
        """Give a file's path in the storage. A missing file is damage, and any other failure is not."""
        path = f"{self._folder}/{name}"
        with reaching(self._storage, path):
            try:
                yield path
            except FileNotFoundError:
                raise DamageError(f"{self._location_of(name)} is missing") from None

    def _location_of(self, name: str) -> str:
        return f"{self.location}/{name}"


def _normalize_index(name: str, index: Index, shape: tuple[int, ...]) -> Index:
    """A user's slices as a box: one for each axis, with bounds that lie inside the shape."""
    padded = (*index, *full_index(shape)[len(index) :])
    are_plain_slices = all(isinstance(span, slice) and span.step in (None, 1) for span in padded)
    if len(padded) > len(shape) or not are_plain_slices:
        raise UsageError(f"{name} has shape {shape}. Give at most one slice for each axis, with no step.")
    bounds = [span.indices(size)[:2] for span, size in zip(padded, shape, strict=True)]
    return tuple(slice(start, max(start, stop)) for start, stop in bounds)


def _split_box(box: Index, out: Array, strides: list[int]) -> Iterator[tuple[Index, Array]]:
    """Cut a box and its output along the first axis that can be cut, into chunks of up to half a task's bytes."""
    axis = next(axis for axis, count in enumerate(out.shape) if count > 1)
    rows_per_chunk = max(1, _TASK_BYTES // 2 // strides[axis])
    earlier_axes = (slice(None),) * axis
    for row in range(0, out.shape[axis], rows_per_chunk):
        chunk = out[(*earlier_axes, slice(row, row + rows_per_chunk))]
        start = box[axis].start + row
        span = slice(start, start + chunk.shape[axis])
        yield (*box[:axis], span, *box[axis + 1 :]), chunk
