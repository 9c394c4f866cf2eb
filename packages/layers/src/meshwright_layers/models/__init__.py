"""Builds a model without weights from its transformers config, in either framework."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from meshwright import StateMap
from meshwright.arrays import Array
from meshwright.modules import Module
from meshwright_layers.models.embeddings import tables_of

#: Tensors' shapes, by name.
Shapes = Mapping[str, tuple[int, ...]]


class Conversion(Protocol):
    """Makes some of a model's tensors, its *results*, out of whole tensors of a checkpoint, its *sources*."""

    @property
    def sources(self) -> tuple[str, ...]: ...
    @property
    def shapes(self) -> Shapes:
        """Of the results, by the names under which `map_files` knows them."""

    def run(self, read: Callable[[str], Array], /) -> dict[str, Array]:
        """The results, given a reader of the sources."""

    def revert(self, read: Callable[[str], Array], read_result: Callable[[str], Array], /) -> dict[str, Array]:
        """The sources that would give other results."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Blueprint:
    """An abstract model, and what loading needs to know of it as it was before `prepare`.

    Attributes:
        model: The model, without weights.
        shapes: Every tensor that a checkpoint can fill, parameters and stored buffers alike.
        map_files: Takes the shapes of a checkpoint's tensors, and relates those that it knows to the model.
        conversions: Takes the same, and lists what must be done first to those whose layout no `StateMap` expresses.
        by_token: The modules that have a row for each token: by their paths, their names in files.
    """

    model: Module
    shapes: Shapes
    map_files: Callable[[Shapes], StateMap]
    conversions: Callable[[Shapes], Sequence[Conversion]] = lambda _: ()
    by_token: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        tables = tables_of(self.model).values()
        names = {table.path: table.name for table in tables if f"{table.path}.weight" in self.shapes}
        object.__setattr__(self, "by_token", names)
