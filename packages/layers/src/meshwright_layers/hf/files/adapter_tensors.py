"""The tensors of a PEFT adapter, by the names that they have in the model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.modules import SCORE, Module, backend_of, join, named_state
from meshwright.modules.selection import with_ancestors
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.transforms.lora.parts import ADAPTER_PARAMETERS, split_name
from meshwright_layers.transforms.lora.targets import tied_names
from meshwright_layers.transforms.lora.tokens import row_paths

_T = TypeVar("_T")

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
# Beside an adapter on the head, PEFT saves the frozen head too.
_FROZEN_COPIES = (".base_layer.weight", ".base_layer.bias")


class LazyTensor(NamedTuple):
    """A tensor's shape, and a function that gives its f32 values."""

    shape: tuple[int, ...]
    read: Callable[[], Array]

    def then(self, function: Callable[[Array], Array]) -> "LazyTensor":
        """The tensor after a function that only rearranges or selects values."""
        shape = function(np.broadcast_to(np.float32(0), self.shape)).shape
        return LazyTensor(shape, lambda: function(self.read()))


class Size(NamedTuple):
    """One layer's rank and alpha."""

    rank: int
    alpha: float


class TokenRows(NamedTuple):
    """The trained rows of the embeddings or of the head, and their tokens."""

    ids: list[int]
    rows: LazyTensor


@dataclass(frozen=True)
class AdapterTensors:
    """The tensors in an adapter's file. A *table* is the embeddings or the head.

    Attributes:
        files: The file.
        by_name: The parameters. A whole table has its trained rows in their places.
        token_rows: By name, the trained rows of each table that is not among those.
        frozen_copies: By name, the weights of the base that PEFT saved though they did not train.
        sizes: The rank and alpha of each module that has LoRA matrices.
    """

    files: TensorFiles
    by_name: dict[str, LazyTensor]
    token_rows: dict[str, TokenRows]
    frozen_copies: dict[str, LazyTensor]
    sizes: dict[str, Size] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path, token_indices: Any) -> "AdapterTensors":
        """Read a safetensors file's header. `token_indices` is the config's `trainable_token_indices`."""
        files = TensorFiles([path])
        by_name = {}
        token_rows = {}
        frozen_copies = {}
        for key, shape in files.shapes.items():
            name = key.removeprefix(PEFT_PREFIX).replace(_WRAPPED_TABLE, ".")
            tensor = LazyTensor(shape, partial(_read_f32, files, key))
            if name.endswith(TOKEN_ROWS_SUFFIX):
                table = name.removesuffix(TOKEN_ROWS_SUFFIX)
                token_rows[table] = TokenRows(_tokens_of(table, token_indices), tensor)
            elif name.endswith(_FROZEN_COPIES):
                frozen_copies[name.replace(".base_layer.", ".")] = tensor
            elif not any(marker in key for marker in _COPIES):
                by_name[name] = tensor
        for table, (ids, rows) in list(token_rows.items()):
            if rows.shape[:-1] != (len(ids),):
                raise UsageError(
                    f"In {path}, the rows of {table} do not fit trainable_token_indices. Restore the adapter."
                )
            if whole := by_name.get(join(table, "weight")):
                by_name[join(table, "weight")] = whole._replace(read=partial(_with_rows, whole, token_rows.pop(table)))
        return cls(files, by_name, token_rows, frozen_copies)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.by_name.items()}

    def read(self, name: str) -> Array:
        return self.by_name[name].read()

    def renamed(self, new_name: Callable[[str], str | None]) -> "AdapterTensors":
        """The tensors under other names of their modules. Those for which the function gives None are left out."""

        def by_module(items: Mapping[str, _T]) -> dict[str, _T]:
            names = {module: new_name(module) for module in items}
            return {name: items[module] for module, name in names.items() if name is not None}

        def by_tensor(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
            kept = {}
            for name, tensor in tensors.items():
                module, role = split_name(name)
                if (renamed := new_name(module)) is not None:
                    kept[join(renamed, role)] = tensor
            return kept

        return replace(
            self,
            by_name=by_tensor(self.by_name),
            token_rows=by_module(self.token_rows),
            frozen_copies=by_tensor(self.frozen_copies),
            sizes=by_module(self.sizes),
        )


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
    """The outermost modules of those of an adapter's tensors that are the base's own."""
    modules = {module for module, role in map(split_name, names) if role not in ADAPTER_PARAMETERS}
    return sorted(module for module in modules if modules.isdisjoint(with_ancestors(module)[:-1]))


def concatenated(tensors: list[LazyTensor], axis: int) -> LazyTensor:
    shape = list(tensors[0].shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return LazyTensor(tuple(shape), lambda: np.concatenate([tensor.read() for tensor in tensors], axis))


def _read_f32(files: TensorFiles, key: str) -> Array:
    return files.read(key).astype(np.float32)


def _with_rows(table: LazyTensor, trained: TokenRows) -> Array:
    values = table.read()
    values[trained.ids] = trained.rows.read()
    return values


def _tokens_of(table: str, token_indices: Any) -> list[int]:
    """A list is for the embeddings, and a dictionary names tables. A table that it lacks is tied to the first."""
    ids = token_indices
    if isinstance(token_indices, dict) and token_indices:
        first_ids = next(iter(token_indices.values()))
        ids = next((ids for name, ids in token_indices.items() if table.endswith(name)), first_ids)
    return ids if isinstance(ids, list) else []
