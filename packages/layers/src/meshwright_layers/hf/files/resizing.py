"""Resizes a checkpoint's token embeddings as they are read, for the tokens that a plan adds."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from meshwright.arrays import Array
from meshwright.state_map import Index, extent, full_index
from meshwright_layers.hf.files.tensors import TensorFiles

_ROWS_AT_ONCE = 4096


class ResizedFiles(TensorFiles):
    """Files in whose embeddings and head each new token's row is the mean of the older tokens' rows.

    A new token's logit is then the mean logit, so the model predicts what it did.

    Args:
        files: The stored weights.
        tables: The names of the tensors that have a row for each token.
        vocab: The number of rows that those get.
        new_ids: The tokens that the stored weights do not know.
    """

    def __init__(self, files: TensorFiles, tables: Sequence[str], vocab: int, new_ids: Sequence[int]) -> None:
        super().__init__(())
        self._files = files
        self._tables = tables
        self._new_ids = np.array(new_ids)
        self._mean_row = cache(self._compute_mean_row)
        self.shapes = files.shapes | {name: (vocab, *files.shapes[name][1:]) for name in tables}
        self.dtypes = files.dtypes

    def read(self, name: str, index: Index | None = None) -> Array:
        if name not in self._tables:
            return self._files.read(name, index)
        rows, *columns = index or full_index(self.shapes[name])
        values = np.empty(extent((rows, *columns)), self.dtypes[name])
        stored_rows = self._files.shapes[name][0]
        if rows.start < stored_rows:
            stored = self._files.read(name, (slice(rows.start, min(rows.stop, stored_rows)), *columns))
            values[: len(stored)] = stored
        ids = np.arange(rows.start, rows.stop)
        is_new = np.isin(ids, self._new_ids) | (ids >= stored_rows)
        if is_new.any():
            values[is_new] = self._mean_row(name)[tuple(columns)]
        return values

    def _compute_mean_row(self, name: str) -> Array:
        stored_rows, *row_shape = self._files.shapes[name]
        count = min(stored_rows, self._new_ids.min())
        total: Array = 0
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = slice(start, min(start + _ROWS_AT_ONCE, count))
            total = total + self._files.read(name, (rows, *full_index(row_shape))).astype(np.float64).sum(0)
        return total / count
