"""Random init: the initial weights of a model that starts from a config, served as if they were a checkpoint's files.

Each number is a hash of the seed, its tensor's name and its position. So a process draws only its own shard, and the
values depend on neither the mesh nor the framework.
"""

import math
from collections.abc import Mapping

import numpy as np

from meshwright.arrays import Array
from meshwright.runtime.process_group import ProcessGroup
from meshwright.runtime.seeds import generator
from meshwright.state_map import Index, full_index
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.models.random_init import RandomInit

_VALUES_AT_ONCE = 2**15


class RandomFiles(TensorFiles):
    def __init__(self, tensors: Mapping[str, RandomInit], seed: int) -> None:
        super().__init__(())
        self._tensors = tensors
        self._seed = seed
        self.shapes = {name: init.shape for name, init in tensors.items()}
        self.dtypes = dict.fromkeys(tensors, np.dtype(np.float32))

    def read(self, name: str, index: Index | None = None) -> Array:
        init = self._tensors[name]
        index = full_index(init.shape) if index is None else index
        values = np.array(np.broadcast_to(init.mean, init.shape)[index], np.float32, order="C")
        if (init.std or init.bound) and values.size:
            self._add_noise(values, name, index)
        if init.zero_row is not None and index[0].start <= init.zero_row < index[0].stop:
            values[init.zero_row - index[0].start] = 0
        return values

    def fingerprint(self) -> str:
        return f"drawn from the seed {self._seed}"

    def digest(self, group: ProcessGroup) -> str:
        return self.fingerprint()

    def _add_noise(self, values: Array, name: str, index: Index) -> None:
        """In place. A value's counter is the tensor's key plus its position in the whole flattened tensor."""
        init = self._tensors[name]
        key: Array = generator(self._seed, name).integers(2**64, dtype=np.uint64)
        row_starts: Array = np.zeros(1, np.uint64)
        for span, next_size in zip(index[:-1], init.shape[1:], strict=True):
            row_starts = np.ravel(row_starts[:, None] + _positions(span)) * np.uint64(next_size)
        columns = key + _positions(index[-1]) if index else key[None]
        matrix = values.reshape(len(row_starts), -1)
        step = max(1, _VALUES_AT_ONCE // len(columns))
        for start in range(0, len(row_starts), step):
            rows = slice(start, start + step)
            matrix[rows] += _noise(init, row_starts[rows, None] + columns)


def _positions(span: slice) -> Array:
    return np.arange(span.start, span.stop, dtype=np.uint64)


def _noise(init: RandomInit, counters: Array) -> Array:
    """SplitMix64 (Steele et al., 2014) gives two uniforms for each counter, and Box and Muller's method a normal."""
    bits = counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    first = _uniform(bits >> np.uint64(32))
    second = _uniform(bits)
    if not init.std:
        return float(init.bound) * (2 * first - 1)
    return float(init.std) * np.sqrt(-2 * np.log(first)) * np.cos(2 * math.pi * second)


def _uniform(bits: Array) -> Array:
    """From the low 32 bits, a number above 0 and up to 1."""
    return (bits.astype(np.uint32).astype(np.float32) + 0.5) * 2.0**-32
