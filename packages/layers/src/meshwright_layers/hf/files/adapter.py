"""Reads a LoRA adapter in PEFT's format, with `meshwright.json` beside it to say how the base was quantized."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.errors import listing
from meshwright.modules import LABELS, Module, backend_of, named_state
from meshwright_layers.hf.files.adapter_tensors import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    SCORE_WEIGHT,
    AdapterTensors,
    TensorPlace,
    fully_trained_modules,
    trained_tensors,
)
from meshwright_layers.hf.files.record import RECORD, read_record
from meshwright_layers.hf.files.source import Source, read_json
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.keys import LORA
from meshwright_layers.options import LoraOptions
from meshwright_layers.transforms.lora import LORA_A, LORA_B, tied_names
from meshwright_layers.transforms.lora.tokens import row_paths

# Keys of PEFT's config that we read, or that do not change what a saved adapter computes. Any
# other that is set stands for a variant, such as DoRA, that we would get wrong.
_SUPPORTED_KEYS = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout"),
    *("use_rslora", "target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "inference_mode", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"),
    *("ensure_weight_tying", "trainable_token_indices"),
}
# In an adapter of ours, these only tell PEFT how to fuse the experts.
_EXPERT_KEYS = {"target_parameters", "rank_pattern", "alpha_pattern"}
_HARMLESS_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "orthogonal")}


@dataclass(frozen=True)
class Adapter:
    """A saved adapter, and the sections of a plan under which a model can take it.

    Attributes:
        source: Its files.
        base: The name or folder of its base model.
        revision: The base's revision on the Hub.
        lora: The [lora] section that it was made with.
        quant: The [quant] section of its base in training.
        tensors: Its weights.
        base_fingerprint: The fingerprint of the base's weights, if the base was a folder.
        changes: How its plan changed the base's config and tokens.
        scorer: The labels and the padding token of its score head, if we saved one.
    """

    source: Source
    base: str
    revision: str
    lora: dict[str, Any]
    quant: dict[str, Any] | None
    tensors: AdapterTensors
    base_fingerprint: str | None
    changes: dict[str, Any]
    scorer: dict[str, Any]

    @classmethod
    def find(cls, source: Source) -> "Adapter | None":
        """The adapter in these files, which must name a base that can be found. None if they hold no adapter."""
        adapter = cls.read(source)
        if adapter is None:
            return None
        config_path = source.folder / ADAPTER_CONFIG
        if not adapter.base:
            raise UsageError(f"{config_path} names no base model. Set its base_model_name_or_path.")
        base = str(Path(adapter.base).resolve()) if Path(adapter.base).is_dir() else adapter.base
        if Path(base).is_absolute() and not Path(base).is_dir():
            raise UsageError(f"The adapter's base {base} is gone. Put its new place into {config_path}.")
        return replace(adapter, base=base)

    @classmethod
    def read(cls, source: Source) -> "Adapter | None":
        """As `find`, for a base that is at hand."""
        if not (source.folder / ADAPTER_CONFIG).is_file():
            return None
        config = read_json(source.folder / ADAPTER_CONFIG)
        record = read_record(source)
        _check_plain_lora(source, config, is_ours=bool(record))
        tensors = _open_tensors(source, config)
        return cls(
            source=source,
            base=str(config.get("base_model_name_or_path") or ""),
            revision=config.get("revision") or "main",
            lora=_saved_lora_section(config, record, tensors),
            quant=record.get("quant"),
            tensors=tensors,
            base_fingerprint=record.get("base_fingerprint"),
            changes=record.get("model") or {},
            scorer=record.get("scorer") or {},
        )

    def lora_section(self, requested: LoraOptions | None) -> dict[str, Any]:
        """The [lora] to load it with.

        A plan may repeat what the adapter says, choose its dropout and train more tokens, but not contradict it.
        """
        if requested is None:
            return self.lora
        for key in requested.model_fields_set - {"dropout", "train_tokens"}:
            value = getattr(requested, key)
            if not _agrees(key, value, self.lora[key]):
                raise UsageError(
                    f"{self.source.name} is an adapter, and lora.{key} = {value} is not what it was made with. Remove "
                    "the key to go on training it, or export it as a merged model to put a new adapter on top."
                )
        section = self.lora | {"train_tokens": [*self.lora["train_tokens"], *requested.train_tokens]}
        if "dropout" in requested.model_fields_set:
            section["dropout"] = requested.dropout
        return section

    def resized(self, table_rows: dict[str, int]) -> "Adapter":
        """The adapter with the vocabulary size that its whole embeddings or head show. Itself, if that is the model's.

        Args:
            table_rows: The number of rows of the model's embeddings and head, by their names.
        """
        for table, rows in table_rows.items():
            saved_shape = self.tensors.shapes.get(f"{table}.weight")
            if saved_shape is not None and saved_shape[0] != rows:
                vocab = saved_shape[0]
                config = self.changes.get("config", {}) | {"vocab_size": vocab}
                return replace(self, changes={"config": config, "new_ids": list(range(rows, vocab))})
        return self

    def without(self, modules: Collection[str]) -> "Adapter":
        """The adapter without what it has for these children of the model, such as a head that is replaced."""
        return replace(self, tensors=self.tensors.without(modules))

    def check_names(self, model: Module) -> None:
        """Every tensor must belong to a module of this model, which has no adapter yet."""
        modules = {name.rpartition(".")[0] for name in (*named_state(model).by_name, *tied_names(model))}
        unmatched = [name for name in self.tensors.shapes if _module_of(name) not in modules]
        unmatched += [table for table in self.tensors.tokens if table not in modules]
        if unmatched:
            raise UsageError(
                f"These tensors of the adapter {self.source.name} match nothing in {self.base or 'this model'}: "
                f"{listing(unmatched)}. It was made for another model; check base_model_name_or_path."
            )

    def check_base(self, files: TensorFiles) -> None:
        """A base in a folder must have the weights that the adapter was trained on."""
        if self.base_fingerprint and self.base_fingerprint != files.fingerprint():
            raise UsageError(
                f"The weights in {self.base} have changed since the adapter {self.source.name} was trained. "
                f"Restore them, or to use these, remove base_fingerprint from its {RECORD}."
            )

    def load_into(self, model: Module, device: Any) -> None:
        """Fill the trainable parameters. A score head or a row of `lora.train_tokens` that it lacks stays as it is."""
        backend = backend_of(model)
        places = trained_tensors(model)
        if LABELS.own(model) is not None and SCORE_WEIGHT not in self.tensors.shapes:
            del places[SCORE_WEIGHT]
        state = named_state(model)
        parameters = backend.parameters(model)
        if mismatched := sorted(places.keys() ^ self.tensors.shapes.keys()):
            raise UsageError(
                f"The adapter {self.source.name} and its base {self.base} do not agree on: {listing(mismatched)}. "
                "If these are tied weights, the adapter unties them: merge it with PEFT."
            )
        self._check_ties(model, places)
        paths = {place.path for place in places.values()}
        values = {path: state.to_live(path, self.tensors.read) for path in paths}
        for path, value in values.items():
            shape = tuple(parameters[path].value.shape)
            if value.shape != shape:
                name = state.by_live[path][0].name
                raise UsageError(
                    f"In the adapter {self.source.name}, {name} is {value.shape}, not {shape}. Check its base model."
                )
        values |= self._token_rows(model)
        for path, value in values.items():
            backend.fill(model, path, value.__getitem__, device)

    def _check_ties(self, model: Module, places: dict[str, TensorPlace]) -> None:
        parameters = backend_of(model).parameters(model)
        first_names: dict[tuple[int, tuple[int, ...]], str] = {}
        for name, place in places.items():
            first = first_names.setdefault((parameters[place.path].identity, place.at), name)
            if first != name and not np.array_equal(self.tensors.read(first), self.tensors.read(name)):
                raise UsageError(f"The adapter {self.source.name} unties {first} and {name}. Merge it with PEFT.")

    def _token_rows(self, model: Module) -> dict[str, Array]:
        """The model's rows of `lora.train_tokens`, by their path, with the saved rows in their places."""
        backend = backend_of(model)
        train_tokens = LORA.of(model).train_tokens
        paths = {table.name: path for path, table in row_paths(model).items()}
        values = {}
        for table, ids in self.tensors.tokens.items():
            if table not in paths or not set(ids) <= set(train_tokens):
                raise UsageError(
                    f"The adapter {self.source.name} has rows of {table} that this model does not train apart. Give "
                    "the model the same lora.train_tokens, or if the adapter unties the head, merge it with PEFT."
                )
            path = paths[table]
            rows = backend.to_numpy(backend.parameters(model)[path].value).astype(np.float32)
            saved_rows = self.tensors.rows(table)
            if saved_rows.shape[1] != rows.shape[1]:
                raise UsageError(f"In the adapter {self.source.name}, {table} has another width. Check its base model.")
            slots = [train_tokens.index(token) for token in ids]
            rows[slots] = saved_rows
            values[path] = rows
        return values


def _check_plain_lora(source: Source, config: dict[str, Any], *, is_ours: bool) -> None:
    supported = _SUPPORTED_KEYS | _EXPERT_KEYS if is_ours else _SUPPORTED_KEYS
    unsupported = [
        key
        for key, value in config.items()
        if value and key not in supported and value not in _HARMLESS_VALUES.get(key, ())
    ]
    is_lora = config.get("peft_type") == "LORA"
    if unsupported or not is_lora:
        variant = listing(unsupported) if is_lora else config.get("peft_type")
        raise UsageError(
            f"The adapter {source.name} uses {variant}, and only plain LoRA loads here. Merge it with PEFT."
        )


def _open_tensors(source: Source, config: dict[str, Any]) -> AdapterTensors:
    path = source.fetch(ADAPTER_WEIGHTS)
    if path is None:
        raise UsageError(f"The adapter {source.name} has no {ADAPTER_WEIGHTS}. Save it again as safetensors.")
    tensors = AdapterTensors(path, config.get("trainable_token_indices"))
    names = list(tensors.shapes)
    if embeddings := [name for name in names if ".base_layer." in name or ".lora_embedding_" in name]:
        raise UsageError(
            f"The adapter {source.name} changes embeddings ({embeddings[0]}), which does not load here. "
            "Merge it with PEFT."
        )
    if not any(name.endswith(LORA_A) for name in names):
        raise UsageError(f"The adapter {source.name} has no LoRA tensors, only: {listing(names)}.")
    return tensors


def _saved_lora_section(config: dict[str, Any], record: dict[str, Any], tensors: AdapterTensors) -> dict[str, Any]:
    targets = [_module_of(name) for name in tensors.shapes if name.endswith(f".{LORA_A}")]
    is_one_layer = LORA_A in tensors.shapes  # A model that is itself one linear layer has no name for it.
    return {
        "rank": config.get("r", 8),
        "alpha": config.get("lora_alpha", 8),
        "rank_stabilized": bool(config.get("use_rslora")),
        "dropout": record.get("dropout", config.get("lora_dropout") or 0.0),
        "targets": None if is_one_layer else targets,
        "train_modules": fully_trained_modules(tensors.shapes),
        "train_tokens": [token for tokens in tensors.tokens.values() for token in tokens],
    }


def _agrees(key: str, requested: Any, saved: Any) -> bool:
    """Each of a plan's patterns must select a saved module, and its targets must select them all."""
    saved = [] if saved is None else saved
    if not isinstance(requested, tuple):
        return requested in (None, saved)
    matches = [{module for module in saved if fnmatchcase(f".{module}.", f"*.{pattern}.*")} for pattern in requested]
    if not all(matches):
        return False
    return key == "train_modules" or set().union(*matches) == set(saved)


def _module_of(name: str) -> str:
    """The module of the base model that a tensor belongs to."""
    depth = 2 if name.endswith((LORA_A, LORA_B)) else 1
    return ".".join(name.split(".")[:-depth])
