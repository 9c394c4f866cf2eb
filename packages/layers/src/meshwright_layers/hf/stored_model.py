"""Finds the files of the model that a plan names, and builds that model from them, without weights."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from meshwright import Plan, UsageError
from meshwright.modules import Module
from meshwright_layers.hf.description import Description
from meshwright_layers.hf.files.adapter import Adapter
from meshwright_layers.hf.files.record import read_record
from meshwright_layers.hf.files.source import Source
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized.planning import is_stored_quantized
from meshwright_layers.hf.quantized.reading import QuantizedFiles
from meshwright_layers.hf.random_files import RandomFiles
from meshwright_layers.keys import DESCRIBED
from meshwright_layers.models import Blueprint
from meshwright_layers.models.random_init import RandomInit

_log = logging.getLogger("meshwright.layers")


class Backend(Protocol):
    """How a framework builds a language model, and what it knows of a prepared one."""

    def build(self, config: Any, seed: int, trust_remote_code: bool, /) -> Blueprint: ...
    def initial_values(self, model: Module, seed: int, /) -> dict[str, RandomInit]: ...
    def cannot_pack(self, model: Module, /) -> str | None: ...
    def cannot_share_prefix(self, model: Module, /) -> str | None: ...
    def cannot_read_out(self, model: Module, /) -> str | None: ...
    def sees_future(self, model: Module, /) -> bool: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from meshwright_layers.models import torch

        return torch
    from meshwright_layers.models import jax

    return jax


class Sources(NamedTuple):
    """Where a model's files are. All are None for a model that starts from a family's name or a config file.

    Attributes:
        named: What the plan names: a model or an adapter.
        adapter: The adapter, if the plan names one.
        base: The model that has the config and any weights.
    """

    named: Source | None
    adapter: Adapter | None
    base: Source | None


def find_sources(plan: Plan) -> Sources:
    from transformers import CONFIG_MAPPING

    options = plan.model
    if options.origin is None:
        raise UsageError("No model is named. Pass --model, or set model.name or model.from_config in the plan.")
    if options.name is None:
        is_family_or_file = options.from_config in CONFIG_MAPPING or Path(options.from_config).is_file()
        if not is_family_or_file:
            source = Source.find(options.from_config, options.revision, options)
            return Sources(source, None, source)
        if options.revision != "main":
            raise UsageError(
                f'model.revision = "{options.revision}" is for a model on the Hub, and model.from_config is a family '
                "or a file. Remove the key."
            )
        return Sources(None, None, None)
    if options.from_config is not None:
        _log.warning("model.from_config has no effect, since model.name has weights and a config of its own.")
    source = Source.find(options.name, options.revision, options)
    adapter = Adapter.find(source)
    base = source if adapter is None else Source.find(adapter.base, adapter.revision, options)
    return Sources(source, adapter, base)


class StoredModel:
    """A model as its files have it, before `prepare`. Its weights are fetched only when `files` is first used."""

    def __init__(self, plan: Plan) -> None:
        self._named, self.adapter, self.base = find_sources(plan)
        self.framework = plan.choose_framework()
        self.model_backend = backend(self.framework)
        self.description, self.blueprint = self._build(plan)
        if self.adapter is not None:
            resized = self.adapter.resized(self._table_rows())
            if resized is not self.adapter:
                self.adapter = resized
                self.description, self.blueprint = self._build(plan)
        self.is_quantized = not self.description.is_random_init and is_stored_quantized(
            self.description.name, self.description.stored_config.values
        )
        DESCRIBED.set(self.blueprint.model, self.description.changes_as_json())

    @property
    def commit(self) -> str | None:
        return None if self.base is None or self.description.is_random_init else self.base.commit

    @cached_property
    def files(self) -> TensorFiles:
        """The base's weights."""
        assert self.base is not None
        files = TensorFiles(self.base.weight_files())
        if not self.is_quantized:
            return files
        return QuantizedFiles(self.description.name, files, read_record(self.base).get("quant"))

    def use_random_init(self, seed: int) -> None:
        """Make `files` give random initial values. Call it before `prepare` changes the model."""
        self.files = RandomFiles(self.model_backend.initial_values(self.blueprint.model, seed), seed)

    def _build(self, plan: Plan) -> tuple[Description, Blueprint]:
        adapter_changes = None if self.adapter is None else self.adapter.changes
        description = Description(plan, self._named, self.base, adapter_changes)
        return description, self.model_backend.build(description.config, plan.seed, plan.model.trust_remote_code)

    def _table_rows(self) -> dict[str, int]:
        """The number of rows of the embeddings and of the head, by their names."""
        shapes = self.blueprint.shapes
        return {name: shapes[f"{path}.weight"][0] for path, name in self.blueprint.by_token.items()}
