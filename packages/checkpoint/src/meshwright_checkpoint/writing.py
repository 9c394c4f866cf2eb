"""Writes one rank's shards of a snapshot as safetensors files."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.files.host_arrays import release_pages
from meshwright.files.safetensors_format import header
from meshwright.interfaces import Storage
from meshwright.state_map import Index, Overlap, extent, full_index
from meshwright_checkpoint.arrays import aligned_empty, as_bytes, backend_of, round_up
from meshwright_checkpoint.manifest import BLOCK_BYTES, DTYPES, checksum
from meshwright_checkpoint.state.capture import Snapshot
from meshwright_checkpoint.state.places import Place
from meshwright_checkpoint.threads import run_in_threads

# A rank writes its files in parallel: one, and another for each _BYTES_PER_FILE, up to _MAX_FILES.
_MAX_FILES = 4
_BYTES_PER_FILE = 2**26
_COPY_CHUNK_BYTES = 2**24
_MAX_COPY_THREADS = 8


@dataclass(frozen=True)
class _WriteItem:
    """A shard that this rank writes. `fetch` gives its data in NumPy."""

    fetch: Callable[[], Array]
    on_host: bool
    dtype: np.dtype[Any]
    place: Place
    index: Index

    @property
    def shape(self) -> tuple[int, ...]:
        return extent(self.index)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class StagingBuffer:
    """The host memory of a background save. It is kept for the next, since touching new pages doubles a copy's time."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def allocate(self, items: list[_WriteItem]) -> Iterator[Array]:
        """An aligned array for each item. They overwrite those of the previous call."""
        *offsets, total = np.cumsum([0, *(round_up(item.nbytes, 64) for item in items)]).tolist()
        if total > len(self._bytes):
            self._bytes = np.empty(0, np.uint8)  # The old memory is freed first.
            self._bytes = aligned_empty((total + total // 64,), self._bytes.dtype)  # With room for a log to grow.
        for item, offset in zip(items, offsets, strict=True):
            yield self._bytes[offset : offset + item.nbytes].view(item.dtype).reshape(item.shape)


class ShardWriter:
    """Writes the shards of a snapshot that fall to this rank.

    Attributes:
        tensors: The manifest's record of every tensor that this rank knows of, which `write` fills in.
        models_digest: A checksum of the names in the models, by which ranks tell that they hold the same ones.
        objects: The snapshot's `objects`.
    """

    def __init__(self, snapshot: Snapshot, *, bypass_queue: bool = False) -> None:
        self.tensors: dict[str, dict[str, Any]] = {}
        names = [(placed.path, list(placed.model.arrays)) for placed in snapshot.models if "@" not in placed.path]
        self.models_digest = checksum(repr(names).encode())
        self.objects = snapshot.objects
        self._items: list[_WriteItem] = []
        self._descriptions: list[tuple[Place, tuple[int, ...], str]] = []
        snapshot.complete()
        for entry in snapshot.entries:
            backend = backend_of(entry.value)
            shape, dtype = entry.place.describe(entry.value)
            self._descriptions.append((entry.place, shape, dtype))
            try:
                shards = list(entry.shards_to_write(snapshot.process_group))
            except UsageError as error:
                raise UsageError(f"{entry.place.label} cannot be saved: {error}.") from None
            for shard in shards:
                if 0 in extent(shard.index):
                    continue
                fetch = backend.fetcher(shard.data, bypass_queue=bypass_queue)
                on_host = backend.on_host(shard.data)
                self._items.append(_WriteItem(fetch, on_host, DTYPES[dtype], entry.place, shard.index))

    def stage(self, staging_buffer: StagingBuffer) -> None:
        """Copy the shards to host memory of their own, so that training can go on while they are written."""
        buffers = staging_buffer.allocate([item for item in self._items if item.on_host])
        tasks = []
        for number, item in enumerate(self._items):
            value = item.fetch()  # From a device, this is a copy already.
            if item.on_host:
                buffer = next(buffers)
                tasks += _copy_tasks(buffer, value)
                value = buffer
            self._items[number] = replace(item, fetch=partial(np.asarray, value))
        run_in_threads(tasks, min(_usable_cores(), _MAX_COPY_THREADS))

    def write(self, storage: Storage, folder: str, file_name: Callable[[int], str]) -> list[dict[str, Any]]:
        """Write the files, add their pieces to `tensors`, and return the manifest's records of the files."""
        for place, shape, dtype in self._descriptions:
            for name, tensor_shape in place.shapes(shape).items():
                declare_tensor(self.tensors, name, dtype, tensor_shape)
        files = []
        tasks = []
        for number, items in enumerate(_split_into_files(self._items)):
            file: dict[str, Any] = {"name": file_name(number)}
            files.append(file)
            tasks.append(partial(storage.write, f"{folder}/{file['name']}", self._file_chunks(number, items, file)))
        run_in_threads(tasks, _MAX_FILES)
        return files

    def _file_chunks(self, number: int, items: list[_WriteItem], file: dict[str, Any]) -> Iterator[bytes | memoryview]:
        """Yield a file's bytes, and meanwhile fill in its record, `file`, and those of its pieces."""
        items.sort(key=lambda item: -item.dtype.itemsize)  # This keeps every tensor aligned.
        contents = [(item, list(item.place.overlaps(item.index))) for item in items]
        header_entries = {
            self._safetensors_key(name, overlap): (extent(overlap.index), item.dtype)
            for item, overlaps in contents
            for name, overlap in overlaps
        }
        header_bytes = header(header_entries)
        file |= {"size": len(header_bytes), "header_size": len(header_bytes), "header_checksum": checksum(header_bytes)}
        yield header_bytes
        for item, overlaps in contents:
            value = item.fetch()
            for name, overlap in overlaps:
                data = as_bytes(overlap.of(value))
                checksums = []
                for start in range(0, len(data), BLOCK_BYTES):  # One at a time, so that it is written from the cache.
                    block = data[start : start + BLOCK_BYTES]
                    checksums.append(checksum(block))
                    yield block.data
                piece = {
                    "file": number,
                    "offset": file["size"],
                    "start": [span.start for span in overlap.index],
                    "shape": extent(overlap.index),
                    "checksums": "".join(checksums),
                }
                self.tensors[name]["pieces"].append(piece)
                file["size"] += len(data)
                release_pages()

    def _safetensors_key(self, name: str, overlap: Overlap) -> str:
        if overlap.index == full_index(self.tensors[name]["shape"]) and name != "__metadata__":
            return name
        spans = ",".join(f"{span.start}:{span.stop}" for span in overlap.index)
        return f"{name}[{spans}]"


def declare_tensor(tensors: dict[str, dict[str, Any]], name: str, dtype: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """Add a tensor's record, or grow it to hold `shape`, since several live arrays may make up one tensor."""
    tensor = tensors.setdefault(name, {"dtype": dtype, "shape": shape, "pieces": []})
    tensor["shape"] = tuple(map(max, tensor["shape"], shape))
    return tensor


def _split_into_files(items: list[_WriteItem]) -> list[list[_WriteItem]]:
    """Groups of about equal size. There is always one, so that a file is left to show a lost manifest."""
    total_bytes = sum(item.nbytes for item in items)
    file_count = min(_MAX_FILES, 1 + total_bytes // _BYTES_PER_FILE)
    groups: list[list[_WriteItem]] = [[] for _ in range(file_count)]
    sizes = [0] * file_count
    for item in sorted(items, key=lambda item: -item.nbytes):
        smallest = sizes.index(min(sizes))
        groups[smallest].append(item)
        sizes[smallest] += item.nbytes
    return [group for group in groups if group] or [[]]


def _copy_tasks(target: Array, source: Array) -> list[Callable[[], object]]:
    """A copy, cut along the first axis into tasks for several threads."""
    if not target.shape:
        return [partial(np.copyto, target[...], source[...])]
    rows_per_task = max(1, _COPY_CHUNK_BYTES * len(target) // target.nbytes)
    spans = [slice(row, row + rows_per_task) for row in range(0, len(target), rows_per_task)]
    return [partial(np.copyto, target[span], source[span]) for span in spans]


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
