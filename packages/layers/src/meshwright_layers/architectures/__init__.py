"""Builds a model without weights from its transformers config, in either framework."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from meshwright import StateMap
from meshwright.modules import Module

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Blueprint:
    """An abstract model, and what loading needs to know of it as it was before `prepare`.

    `shapes` has every tensor that a checkpoint can fill, parameters and stored buffers alike.
    `map_files` takes the shapes of a checkpoint's tensors, and relates those it knows to the model.
    """

    model: Module
    shapes: Shapes
    map_files: Callable[[Shapes], StateMap]
