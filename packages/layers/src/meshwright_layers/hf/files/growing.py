"""A checkpoint's tensors, with rows for the tokens that a plan adds."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from meshwright.arrays import Array
from meshwright.state_map import Index, extent, whole
from meshwright_layers.hf.files.tensors import TensorFiles

_ROWS_AT_ONCE = 4096


class GrownFiles(TensorFiles):
    """In the named tensors, each new token's row is the mean of the older tokens' rows.

    A new token's logit is then the mean logit, so the model predicts what it did.
    """

    def __init__(self, files: TensorFiles, names: Sequence[str], vocab: int, new_ids: Sequence[int]) -> None:
        super().__init__(())
        self._files = files
        self._names = names
        self._new = np.array(new_ids)
        self.shapes = files.shapes | {name: (vocab, *files.shapes[name][1:]) for name in names}
        self.dtypes, self._mean = files.dtypes, cache(self._find_mean)

    def read(self, name: str, index: Index | None = None) -> Array:
        if name not in self._names:
            return self._files.read(name, index)
        rows, *rest = index or whole(self.shapes[name])
        values = np.empty(extent((rows, *rest)), self.dtypes[name])
        stored = self._files.shapes[name][0]
        if rows.start < stored:
            old = self._files.read(name, (slice(rows.start, min(rows.stop, stored)), *rest))
            values[: len(old)] = old
        ids = np.arange(rows.start, rows.stop)
        if (is_new := np.isin(ids, self._new) | (ids >= stored)).any():
            values[is_new] = self._mean(name)[tuple(rest)]
        return values

    def _find_mean(self, name: str) -> Array:
        stored, *others = self._files.shapes[name]
        count = min(stored, self._new.min())
        parts = (slice(at, min(at + _ROWS_AT_ONCE, count)) for at in range(0, count, _ROWS_AT_ONCE))
        return sum(self._files.read(name, (part, *whole(others))).astype(np.float64).sum(0) for part in parts) / count
