"""Where a live array goes in a checkpoint, and which process writes each part of it."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from meshwright import StateMap
from meshwright.arrays import Array
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Index, Overlap, Piece
from meshwright_checkpoint.arrays import Shard, arrays_of
from meshwright_checkpoint.state.kinds import Model

_PLAIN = StateMap([Piece("", "")])


@dataclass(frozen=True)
class Place:
    """The array `live` of a layout, whose tensors' names follow `prefix`. With no layout, the prefix is the name."""

    prefix: str
    live: str = ""
    layout: StateMap = _PLAIN

    @property
    def label(self) -> str:
        return self.prefix + self.layout.by_live[self.live][0].name

    def shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {self.prefix + name: sizes for name, sizes in self.layout.shapes(self.live, shape).items()}

    def overlaps(self, index: Index) -> Iterator[tuple[str, Overlap]]:
        return ((self.prefix + overlap.piece.name, overlap) for overlap in self.layout.overlaps(self.live, index))


@dataclass(frozen=True)
class PlacedModel:
    """A model of the state, at `path`."""

    path: str
    model: Model
    layout: StateMap

    def place(self, live: str, prefix: str | None = None) -> Place:
        return Place(f"{self.path}/" if prefix is None else prefix, live, self.layout)


@dataclass(frozen=True)
class Entry:
    """An array to save. Of the processes that hold a part, the `writer` is the first, any one, or each for itself."""

    place: Place
    value: Array
    writer: Literal["first", "any", "each"]

    def own_shards(self, peers: ProcessGroup) -> Iterator[Shard]:
        for shard in arrays_of(self.value).shards(self.value):
            position, count = shard.replica or (peers.rank, peers.size)
            turn = zlib.crc32(self.place.label.encode(errors="replace")) % count if self.writer == "any" else 0
            if position == turn or (self.writer == "each" and shard.replica is None):
                yield shard
