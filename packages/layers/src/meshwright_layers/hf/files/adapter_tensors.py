"""The tensors of a PEFT adapter, by the names that they have in the model."""

from pathlib import Path
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_layers.hf.files.tensors import TensorFiles

PREFIX = "base_model.model."
#: The end of the name of a table's trained rows. Despite the word, they replace the base's rows.
ROWS_KEY = ".token_adapter.trainable_tokens_delta"
# After a resize, PEFT saves all that is in its wrappers of the embeddings and the head.
_COPIES = (".original_module.", ".modules_to_save.")
_WRAPPED = ".token_adapter.base_layer."


class AdapterTensors:
    """`shapes` has the parameters, and `tokens` the ids of the trained rows of each table that is not among those.

    `indices` is the config's `trainable_token_indices`.
    """

    def __init__(self, path: Path, indices: Any) -> None:
        self.files = TensorFiles([path])
        keys = [key for key in self.files.shapes if not any(part in key for part in _COPIES)]
        self._keys = {key.removeprefix(PREFIX).replace(_WRAPPED, "."): key for key in keys}
        self.shapes = {name: self.files.shapes[key] for name, key in self._keys.items() if not name.endswith(ROWS_KEY)}
        tables = [name.removesuffix(ROWS_KEY) for name in self._keys if name.endswith(ROWS_KEY)]
        self._tokens = {table: _indices_of(table, indices) for table in tables}
        for table, tokens in self._tokens.items():
            if self.files.shapes[self._keys[table + ROWS_KEY]][:-1] != (len(tokens),):
                raise UsageError(
                    f"In {path}, the rows of {table} do not fit trainable_token_indices. Restore the adapter."
                )
        self.tokens = {table: ids for table, ids in self._tokens.items() if f"{table}.weight" not in self.shapes}

    def read(self, name: str) -> Array:
        """A parameter. A whole table has its trained rows in their places."""
        value = self.files.read(self._keys[name]).astype(np.float32)
        if (table := name.removesuffix(".weight")) in self._tokens:
            value[self._tokens[table]] = self.rows(table)
        return value

    def rows(self, table: str) -> Array:
        return self.files.read(self._keys[table + ROWS_KEY]).astype(np.float32)


def _indices_of(table: str, indices: Any) -> list[int]:
    """A list is for the embeddings, and a dictionary names tables. One that it lacks is tied to the first."""
    if isinstance(indices, dict) and indices:
        indices = next((ids for name, ids in indices.items() if table.endswith(name)), next(iter(indices.values())))
    return indices if isinstance(indices, list) else []
