"""Serves a checkpoint as a scorer's: without the language model's head, and with a score head."""

from collections.abc import Collection

from meshwright.arrays import Array
from meshwright.state_map import Index
from meshwright_layers.hf.files.tensors import TensorFiles


class ScorerFiles(TensorFiles):
    """A checkpoint's tensors, of which some are left out, and others added or replaced.

    Args:
        files: The stored weights.
        dropped: The names of the language model's head.
        new: The initial values of a new head. It is empty if the stored head is kept.
    """

    def __init__(self, files: TensorFiles, dropped: Collection[str], new: TensorFiles) -> None:
        super().__init__(())
        self._files = files
        self._new = new
        self.shapes = {name: shape for name, shape in files.shapes.items() if name not in dropped} | new.shapes
        self.dtypes = files.dtypes | new.dtypes

    def read(self, name: str, index: Index | None = None) -> Array:
        return (self._new if name in self._new.shapes else self._files).read(name, index)
