"""Where a live array goes in a checkpoint, and which rank writes each of its shards."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from meshwright import StateMap
from meshwright.arrays import Array, dtype_name
from meshwright.modules.holders import Holders
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Index, Overlap, Piece
from meshwright_checkpoint.arrays import Shard, backend_of
from meshwright_checkpoint.state.kinds import Model

_SINGLE_TENSOR = StateMap([Piece("", "")])


@dataclass(frozen=True)
class Place:
    """The checkpoint tensors that one live array maps to.

    Attributes:
        prefix: What goes before the layout's names. With no layout, it is the tensor's whole name.
        live: The array's path in the layout.
        layout: The map from a model's live arrays to named tensors.
        holders: The processes that have the array, if only some stages of a pipeline do.
    """

    prefix: str
    live: str = ""
    layout: StateMap = _SINGLE_TENSOR
    holders: Holders | None = None

    @property
    def is_absent(self) -> bool:
        """Whether only other processes have the array's values."""
        return self.holders is not None and not self.holders.is_here

    def describe(self, value: Array) -> tuple[tuple[int, ...], str]:
        """The live array's global shape, and the name of its dtype."""
        return (tuple(value.shape), dtype_name(value)) if self.is_absent else backend_of(value).describe(value)

    @property
    def label(self) -> str:
        """The name of its first tensor."""
        return self.prefix + self.layout.by_live[self.live][0].name

    def shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Its tensors' shapes by name, given the live array's."""
        return {self.prefix + name: sizes for name, sizes in self.layout.shapes(self.live, shape).items()}

    def overlaps(self, index: Index) -> Iterator[tuple[str, Overlap]]:
        """For a box of the live array, each tensor that it touches, and where."""
        for overlap in self.layout.overlaps(self.live, index):
            yield self.prefix + overlap.piece.name, overlap


@dataclass(frozen=True)
class PlacedModel:
    """A model, with its path in the state and the layout of its arrays."""

    path: str
    model: Model
    layout: StateMap

    def place(self, live: str, prefix: str | None = None) -> Place:
        """The place of one of its arrays: under the model's own path, or else under `prefix`."""
        return Place(f"{self.path}/" if prefix is None else prefix, live, self.layout, self.model.holders.get(live))


@dataclass(frozen=True)
class Entry:
    """An array to save.

    Attributes:
        place: Where it goes.
        value: The live array.
        writer: Which of the ranks that hold a shard writes it: the first, any one, or each for itself.
    """

    place: Place
    value: Array
    writer: Literal["first", "any", "each"]

    def shards_to_write(self, process_group: ProcessGroup) -> Iterator[Shard]:
        if self.place.is_absent:
            return
        holders = self.place.holders
        among_all = (
            (process_group.rank, process_group.size) if holders is None else (holders.position, len(holders.ranks))
        )
        for shard in backend_of(self.value).shards(self.value, 0 if holders is None else holders.ranks[0]):
            position, replica_count = shard.replica or among_all
            is_per_process = self.writer == "each" and shard.replica is None
            if is_per_process or position == self._writing_replica(replica_count):
                yield shard

    def _writing_replica(self, replica_count: int) -> int:
        if self.writer != "any":
            return 0
        # By a hash of the name, which spreads the writing over the replicas.
        return zlib.crc32(self.place.label.encode(errors="replace")) % replica_count
