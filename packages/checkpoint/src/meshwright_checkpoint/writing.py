"""Writes one process's share of a snapshot as safetensors files."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.files.safetensors_format import header
from meshwright.interfaces import Storage
from meshwright.state_map import Index, Overlap, extent, whole
from meshwright_checkpoint.arrays import arrays_of, as_bytes, empty
from meshwright_checkpoint.manifest import BLOCK, DTYPES, checksum
from meshwright_checkpoint.state.capture import Snapshot
from meshwright_checkpoint.state.places import Place
from meshwright_checkpoint.threads import run_all

# A process writes up to this many files at once, if each would have this many bytes.
_FILES = 4
_LEAST = 2**26
_COPIED_AT_ONCE = 2**24
_COPYING_THREADS = 8


@dataclass(frozen=True)
class _Box:
    """A shard that this process writes."""

    fetch: Callable[[], Array]
    on_host: bool
    dtype: np.dtype[Any]
    place: Place
    index: Index

    @property
    def shape(self) -> tuple[int, ...]:
        return extent(self.index)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Arena:
    """The memory of a background save. It is kept for the next, since touching fresh pages doubles a copy's time."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def divide(self, boxes: list[_Box]) -> Iterator[Array]:
        ends = np.cumsum([0, *(box.size + -box.size % 64 for box in boxes)]).tolist()
        if ends[-1] > len(self._bytes):
            self._bytes = np.empty(0, np.uint8)
            self._bytes = empty((ends[-1] + ends[-1] // 64,), self._bytes.dtype)  # With room for a log to grow.
        for box, start in zip(boxes, ends, strict=False):
            yield self._bytes[start : start + box.size].view(box.dtype).reshape(box.shape)


class Share:
    """`tensors` describes every tensor that this process knows of. `outline` is equal where the models are."""

    def __init__(self, snapshot: Snapshot, *, aside: bool = False) -> None:
        self.tensors: dict[str, dict[str, Any]] = {}
        self._boxes: list[_Box] = []
        models = [(it.path, list(it.model.arrays)) for it in snapshot.models if "@" not in it.path]
        self.outline = checksum(repr(models).encode())
        self.objects = snapshot.objects
        self._arrays: list[tuple[Place, tuple[int, ...], str]] = []
        snapshot.complete()
        for entry in snapshot.entries:
            arrays = arrays_of(entry.value)
            shape, dtype = arrays.describe(entry.value)
            self._arrays.append((entry.place, shape, dtype))
            try:
                shards = [shard for shard in entry.own_shards(snapshot.peers) if 0 not in extent(shard.index)]
            except UsageError as error:
                raise UsageError(f"{entry.place.label} cannot be saved: {error}.") from None
            self._boxes += [
                _Box(arrays.fetcher(x.data, aside=aside), arrays.on_host(x.data), DTYPES[dtype], entry.place, x.index)
                for x in shards
            ]

    def detach(self, arena: Arena) -> None:
        """Copy the values, so that training can go on."""
        buffers = arena.divide([box for box in self._boxes if box.on_host])
        tasks = []
        for number, box in enumerate(self._boxes):
            value = source = box.fetch()
            if box.on_host:
                value = next(buffers)
                rows = max(1, _COPIED_AT_ONCE * len(value) // box.size) if box.shape else 1
                spans = [slice(at, at + rows) for at in range(0, len(value), rows)] if box.shape else [...]
                tasks += [partial(np.copyto, value[span], source[span]) for span in spans]
            self._boxes[number] = replace(box, fetch=partial(np.asarray, value))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        run_all(tasks, min(cores, _COPYING_THREADS))

    def write(self, storage: Storage, folder: str, name_of: Callable[[int], str]) -> list[dict[str, Any]]:
        """Return the files' records, and add the pieces to `tensors`. There is always one, to show a lost manifest."""
        for place, shape, dtype in self._arrays:
            for name, extents in place.shapes(shape).items():
                declare(self.tensors, name, dtype, extents)
        groups: list[list[_Box]] = [[] for _ in range(min(_FILES, 1 + sum(box.size for box in self._boxes) // _LEAST))]
        sizes = [0] * len(groups)
        for box in sorted(self._boxes, key=lambda box: -box.size):
            groups[least := sizes.index(min(sizes))].append(box)
            sizes[least] += box.size
        groups = [group for group in groups if group] or [[]]
        files: list[dict[str, Any]] = [{"name": name_of(number)} for number in range(len(groups))]
        chunks = [self._chunks(number, groups[number], file) for number, file in enumerate(files)]
        run_all(
            (partial(storage.write, f"{folder}/{f['name']}", c) for f, c in zip(files, chunks, strict=True)), _FILES
        )
        return files

    def _chunks(self, number: int, boxes: list[_Box], file: dict[str, Any]) -> Iterator[bytes | memoryview]:
        boxes.sort(key=lambda box: -box.dtype.itemsize)  # Which keeps every tensor aligned.
        parts = [list(box.place.overlaps(box.index)) for box in boxes]
        pairs = list(zip(boxes, parts, strict=True))
        opening = header({self._key(*part): (extent(part[1].index), box.dtype) for box, own in pairs for part in own})
        file |= {"size": len(opening), "header_size": len(opening), "header_checksum": checksum(opening)}
        yield opening
        for box, own in pairs:
            value = box.fetch()
            for name, part in own:
                data = as_bytes(part.of(value))
                checksums = []
                for at in range(0, len(data), BLOCK):  # A block at a time, so that it is written from the cache.
                    checksums.append(checksum(block := data[at : at + BLOCK]))
                    yield block.data
                place = {"start": [axis.start for axis in part.index], "shape": extent(part.index)}
                piece = {"file": number, "offset": file["size"], **place, "checksums": "".join(checksums)}
                self.tensors[name]["pieces"].append(piece)
                file["size"] += len(data)

    def _key(self, name: str, part: Overlap) -> str:
        if part.index == whole(self.tensors[name]["shape"]) and name != "__metadata__":
            return name
        return f"{name}[{','.join(f'{axis.start}:{axis.stop}' for axis in part.index)}]"


def declare(tensors: dict[str, dict[str, Any]], name: str, dtype: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """Several live arrays may make up one tensor."""
    tensor = tensors.setdefault(name, {"dtype": dtype, "shape": shape, "pieces": []})
    tensor["shape"] = tuple(map(max, tensor["shape"], shape))
    return tensor
