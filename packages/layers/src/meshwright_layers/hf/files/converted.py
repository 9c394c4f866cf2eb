"""Serves tensors that the files store in a layout which cannot be read in slices, such as interleaved experts."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from meshwright.arrays import Array
from meshwright.files.safetensors_format import Specs
from meshwright.state_map import Index
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.models import Conversion


class ConvertedFiles(TensorFiles):
    """A checkpoint in which the results of some conversions take the place of their sources.

    Args:
        files: The stored weights.
        conversions: Each is run whole when one of its results is read. Only the last one's results are kept.
    """

    def __init__(self, files: TensorFiles, conversions: Sequence[Conversion]) -> None:
        super().__init__(())
        self._files = files
        self._by_result = {name: conversion for conversion in conversions for name in conversion.shapes}
        self._by_source = {name: conversion for conversion in conversions for name in conversion.sources}
        self._converted = lru_cache(1)(self._convert)
        self.shapes = {name: shape for name, shape in files.shapes.items() if name not in self._by_source}
        self.dtypes = dict(files.dtypes)
        for name, conversion in self._by_result.items():
            self.shapes[name] = conversion.shapes[name]
            self.dtypes[name] = files.dtypes[conversion.sources[0]]

    def read(self, name: str, index: Index | None = None) -> Array:
        if name not in self._by_result:
            return self._files.read(name, index)
        return np.array(self._converted(self._by_result[name])[name][index or ...])

    def as_stored(self, specs: Specs, value_of: Callable[[str], Array]) -> tuple[Specs, Callable[[str], Array]]:
        """Turn new values of these tensors into values of the files' own, for `write_weights`."""
        stored_specs = {name: spec for name, spec in specs.items() if name not in self._by_result}
        for name, conversion in self._by_source.items():
            dtype = max((specs[result][1] for result in conversion.shapes), key=lambda dtype: dtype.itemsize)
            stored_specs[name] = (self._files.shapes[name], dtype)

        @lru_cache(1)  # The sources of one conversion are asked for one after another.
        def reverted(conversion: Conversion) -> dict[str, Array]:
            return conversion.revert(self._files.read, value_of)

        def stored_value(name: str) -> Array:
            return reverted(self._by_source[name])[name] if name in self._by_source else value_of(name)

        return stored_specs, stored_value

    def _convert(self, conversion: Conversion) -> dict[str, Array]:
        return conversion.run(self._files.read)
