"""The first weights of a model that starts from a config, served as if they were a checkpoint's files.

Each number is a hash of the seed, its tensor's name and its place. So a process draws only its own share, and the
values depend on neither the mesh nor the framework.
"""

import math
from collections.abc import Mapping

import numpy as np

from meshwright.arrays import Array
from meshwright.runtime.process_group import ProcessGroup
from meshwright.runtime.seeds import generator
from meshwright.state_map import Index, whole
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.models.random_init import RandomInit

_AT_ONCE = 2**15


class RandomFiles(TensorFiles):
    def __init__(self, tensors: Mapping[str, RandomInit], seed: int) -> None:
        super().__init__(())
        self._tensors = tensors
        self._seed = seed
        self.shapes = {name: fresh.shape for name, fresh in tensors.items()}
        self.dtypes = dict.fromkeys(tensors, np.dtype(np.float32))

    def read(self, name: str, index: Index | None = None) -> Array:
        fresh = self._tensors[name]
        index = whole(fresh.shape) if index is None else index
        values = np.array(np.broadcast_to(fresh.mean, fresh.shape)[index], np.float32, order="C")
        if (fresh.std or fresh.bound) and values.size:
            key: Array = generator(self._seed, name).integers(2**64, dtype=np.uint64)
            rows: Array = np.zeros(1, np.uint64)
            for part, size in zip(index[:-1], fresh.shape[1:], strict=True):
                rows = np.ravel(rows[:, None] + np.arange(part.start, part.stop, dtype=np.uint64)) * np.uint64(size)
            columns = key + np.arange(index[-1].start, index[-1].stop, dtype=np.uint64) if index else key[None]
            flat = values.reshape(len(rows), -1)
            step = max(1, _AT_ONCE // len(columns))
            for start in range(0, len(rows), step):
                flat[start : start + step] += _drawn(fresh, rows[start : start + step, None] + columns)
        if fresh.zero_row is not None and index[0].start <= fresh.zero_row < index[0].stop:
            values[fresh.zero_row - index[0].start] = 0
        return values

    def fingerprint(self) -> str:
        return f"drawn from the seed {self._seed}"

    def digest(self, peers: ProcessGroup) -> str:
        return self.fingerprint()


def _drawn(fresh: RandomInit, counters: Array) -> Array:
    """SplitMix64 (Steele et al., 2014) gives two uniforms for each counter, and Box and Muller's method a normal."""
    bits = counters * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    first, second = ((x.astype(np.uint32).astype(np.float32) + 0.5) * 2.0**-32 for x in (bits >> np.uint64(32), bits))
    if not fresh.std:
        return float(fresh.bound) * (2 * first - 1)
    return float(fresh.std) * np.sqrt(-2 * np.log(first)) * np.cos(2 * math.pi * second)
