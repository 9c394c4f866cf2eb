"""The tensors of a PEFT adapter, by the names that they have in the model."""

import copy
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.modules import SCORE, Module, backend_of, named_state
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.transforms.lora import LORA_A, LORA_B, tied_names
from meshwright_layers.transforms.lora.tokens import row_paths

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
#: The name of a scorer's head, in an adapter and in a whole model.
SCORE_WEIGHT = f"{SCORE}.weight"
PEFT_PREFIX = "base_model.model."
#: The end of the name of a table's trained rows. Despite the word "delta", they replace the base's rows.
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"

# After a resize, PEFT saves all that is in its wrappers of the embeddings and the head.
_COPIES = (".original_module.", ".modules_to_save.")
_WRAPPED_TABLE = ".token_adapter.base_layer."


class AdapterTensors:
    """The tensors in an adapter's file. A *table* is the embeddings or the head.

    Args:
        path: The safetensors file.
        token_indices: The config's `trainable_token_indices`.

    Attributes:
        shapes: The shape of each parameter.
        tokens: The ids of the trained rows of each table that is not among those parameters.
    """

    def __init__(self, path: Path, token_indices: Any) -> None:
        self.files = TensorFiles([path])
        keys = [key for key in self.files.shapes if not any(marker in key for marker in _COPIES)]
        self._keys = {key.removeprefix(PEFT_PREFIX).replace(_WRAPPED_TABLE, "."): key for key in keys}
        self.shapes = {
            name: self.files.shapes[key] for name, key in self._keys.items() if not name.endswith(TOKEN_ROWS_SUFFIX)
        }
        tables = [name.removesuffix(TOKEN_ROWS_SUFFIX) for name in self._keys if name.endswith(TOKEN_ROWS_SUFFIX)]
        self._all_tokens = {table: _tokens_of(table, token_indices) for table in tables}
        for table, ids in self._all_tokens.items():
            rows_shape = self.files.shapes[self._keys[table + TOKEN_ROWS_SUFFIX]]
            if rows_shape[:-1] != (len(ids),):
                raise UsageError(
                    f"In {path}, the rows of {table} do not fit trainable_token_indices. Restore the adapter."
                )
        self.tokens = {table: ids for table, ids in self._all_tokens.items() if f"{table}.weight" not in self.shapes}

    def without(self, modules: Collection[str]) -> "AdapterTensors":
        """The tensors that are not inside these children of the model."""
        kept = copy.copy(self)
        kept.shapes = {name: shape for name, shape in self.shapes.items() if name.partition(".")[0] not in modules}
        kept.tokens = {table: ids for table, ids in self.tokens.items() if table.partition(".")[0] not in modules}
        return kept

    def read(self, name: str) -> Array:
        """A parameter. A whole table has its trained rows in their places."""
        value = self.files.read(self._keys[name]).astype(np.float32)
        module = name.removesuffix(".weight")
        if module in self._all_tokens:
            value[self._all_tokens[module]] = self.rows(module)
        return value

    def rows(self, table: str) -> Array:
        """The trained rows of a table."""
        return self.files.read(self._keys[table + TOKEN_ROWS_SUFFIX]).astype(np.float32)


class TensorPlace(NamedTuple):
    """Where a named tensor is in a model: its parameter's path, and its position in a stack of layers."""

    path: str
    at: tuple[int, ...]


def trained_tensors(model: Module) -> dict[str, TensorPlace]:
    """Each tensor of a model that belongs in its adapter, by name, but for the rows of `lora.train_tokens`."""
    parameters = backend_of(model).parameters(model)
    paths = {path for path, parameter in parameters.items() if parameter.trainable} - row_paths(model).keys()
    pieces = named_state(model).pieces
    places = {piece.name: TensorPlace(piece.live, piece.at) for piece in pieces if piece.live in paths}
    tied_places = {alias: places[name] for alias, name in tied_names(model).items() if name in places}
    return places | tied_places


def fully_trained_modules(names: Iterable[str]) -> list[str]:
    """The modules of those of an adapter's tensors that are not LoRA matrices."""
    return sorted({name.rpartition(".")[0] for name in names if not name.endswith((LORA_A, LORA_B))})


def _tokens_of(table: str, token_indices: Any) -> list[int]:
    """A list is for the embeddings, and a dictionary names tables. A table that it lacks is tied to the first."""
    ids = token_indices
    if isinstance(token_indices, dict) and token_indices:
        first_ids = next(iter(token_indices.values()))
        ids = next((ids for name, ids in token_indices.items() if table.endswith(name)), first_ids)
    return ids if isinstance(ids, list) else []
