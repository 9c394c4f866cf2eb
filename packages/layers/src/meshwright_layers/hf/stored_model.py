"""Finds the files of the model that a plan names, and builds that model from them, without weights."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from meshwright import Plan, UsageError
from meshwright.modules import SCORE, Module, named_state
from meshwright.options import validate
from meshwright_layers.hf.description import Description
from meshwright_layers.hf.files.adapter import Adapter
from meshwright_layers.hf.files.adapter_tensors import SCORE_WEIGHT
from meshwright_layers.hf.files.converted import ConvertedFiles
from meshwright_layers.hf.files.source import Source
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.quantized.config import is_stored_quantized
from meshwright_layers.hf.quantized.reading import open_weights
from meshwright_layers.hf.random_files import RandomFiles
from meshwright_layers.hf.scorer_files import ScorerFiles
from meshwright_layers.hf.scoring import ScoreHead, head_of_adapter, head_of_config
from meshwright_layers.hf.wrapper_adapters import for_wrapper, vision_for
from meshwright_layers.keys import DESCRIBED, SCORING_PAD_ID
from meshwright_layers.models import Blueprint
from meshwright_layers.models.random_init import RandomInit
from meshwright_layers.models.towers import TOWERS, Towers, is_within
from meshwright_layers.options import ModelOptions
from meshwright_layers.transforms.lora import tied_names
from meshwright_layers.transforms.towers import check_wrapper

_log = logging.getLogger("meshwright.layers")


class Backend(Protocol):
    """How a framework builds a language model, and what it knows of a prepared one."""

    def build(
        self, config: Any, seed: int, trust_remote_code: bool, labels: tuple[str, ...] | None, /
    ) -> Blueprint: ...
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
    options = plan.model
    if options.origin is None:
        raise UsageError("No model is named. Pass --model, or set model.name or model.from_config in the plan.")
    if options.name is None:
        from transformers import CONFIG_MAPPING

        is_family_or_file = options.from_config in CONFIG_MAPPING or Path(options.from_config).is_file()
        if not is_family_or_file:
            source = Source.find(options.from_config, options.revision, options, options.subfolder)
            return Sources(source, None, source)
        if options.revision != "main":
            raise UsageError(
                f'model.revision = "{options.revision}" is for a model on the Hub, and model.from_config is a family '
                "or a file. Remove the key."
            )
        if options.subfolder is not None:
            raise UsageError("model.subfolder cannot apply to a family or a file as model.from_config. Remove the key.")
        return Sources(None, None, None)
    if options.from_config is not None:
        _log.warning("model.from_config has no effect, since model.name has weights and a config of its own.")
    source = Source.find(options.name, options.revision, options, options.subfolder)
    adapter = Adapter.find(source)
    if adapter is None:
        return Sources(source, None, source)
    subfolder = validate(ModelOptions, {"subfolder": adapter.changes.get("subfolder")}, "model").subfolder
    return Sources(source, adapter, Source.find(adapter.base, adapter.revision, options, subfolder))


class StoredModel:
    """A model as its files have it, before `prepare`. Its weights are fetched only when `files` is first used.

    Attributes:
        vision: The plan's `model.vision`. Left out, it becomes "frozen" if images or the adapter need the towers.
    """

    def __init__(self, plan: Plan) -> None:
        self._named, self.adapter, self.base = find_sources(plan)
        self.framework = plan.choose_framework()
        self.model_backend = backend(self.framework)
        self.vision = plan.model.vision
        self._towers_by_class: dict[type, Towers] = {}
        self.description, self.blueprint = self._build(plan)
        if self.adapter is not None:
            resized = self.adapter.resized(self._table_rows())
            if resized is not self.adapter:
                self.adapter = resized
                self.description, self.blueprint = self._build(plan)
        self.is_quantized = not self.description.is_random_init and is_stored_quantized(
            self.description.name, self.description.stored_config.values
        )
        self._mark_model()

    @property
    def labels(self) -> tuple[str, ...] | None:
        head = self.description.score_head
        return None if head is None else head.labels

    @property
    def has_towers(self) -> bool:
        """In JAX, whether it would have any in PyTorch."""
        towers = TOWERS.get(self.blueprint.model)
        return towers is not None and (self.framework != "torch" or towers.paths != towers.for_audio)

    @property
    def commit(self) -> str | None:
        return None if self.base is None or self.description.is_random_init else self.base.commit

    @cached_property
    def files(self) -> TensorFiles:
        """The base's weights."""
        assert self.base is not None
        return open_weights(self.description.name, self.base, self.description.stored_config.values)

    def use_random_init(self, plan: Plan) -> None:
        """Make `files` give random initial values. Call it before `prepare` changes the model."""
        is_whole = (TOWERS.get(self.blueprint.model) or Towers()).are_loaded
        blueprint = self.blueprint if is_whole else self._whole_blueprint(self.description, plan)
        self.files = RandomFiles(self.model_backend.initial_values(blueprint.model, plan.seed), plan.seed)

    def use_images(self, plan: Plan) -> None:
        """Build the wrapper again, with its vision tower."""
        self.vision = "frozen"
        self.blueprint = self.new_blueprint(self.description, plan)
        self._mark_model()

    def use_score_head(self, labels: tuple[str, ...], plan: Plan) -> set[str]:
        """Make the model a scorer of these labels. Returns the names of the model's children that it no longer has."""
        old = self.description.score_head
        head = ScoreHead(labels, is_new=True)
        if old is not None and (old.labels == labels or len(old.labels) == len(labels) == 1):
            head = replace(old, labels=labels)
        elif old is not None:
            _log.warning("The model's head scores %s, so a new one is started for %s.", list(old.labels), list(labels))
        description = self.description.as_scorer(head)
        blueprint = self.new_blueprint(description, plan)
        gone = _children(self.blueprint.model) - _children(blueprint.model)
        self.description = description
        self.blueprint = blueprint
        if self.adapter is not None:
            self.adapter = self.adapter.without({*gone, SCORE} if head.is_new else gone)
        if description.is_random_init:
            self.use_random_init(plan)
        self._mark_model()
        return gone

    def new_blueprint(self, description: Description, plan: Plan) -> Blueprint:
        return self._without_towers(self._whole_blueprint(description, plan))

    def tensors(self, seed: int) -> TensorFiles:
        """The base's weights as the model takes them: in its layouts, and with its head."""
        files = self._with_head(seed)
        conversions = self.blueprint.conversions(files.shapes)
        return ConvertedFiles(files, conversions) if conversions else files

    def _with_head(self, seed: int) -> TensorFiles:
        """A scorer's weights have its head, and not the language model's."""
        head = self.description.score_head
        files = self.files
        if head is None:
            return files
        vocab = self.description.stored_config.config.get_text_config().vocab_size
        used = self.blueprint.map_files(files.shapes).by_name
        dropped = {name for name, shape in files.shapes.items() if name not in used and shape[:1] == (vocab,)}
        new = {}
        is_in_adapter = self.adapter is not None and SCORE_WEIGHT in self.adapter.tensors.shapes
        if head.is_new or is_in_adapter:  # The adapter's head then replaces these values.
            new[SCORE_WEIGHT] = RandomInit(
                self.blueprint.shapes[SCORE_WEIGHT], std=_initial_std(self.description.config)
            )
        return ScorerFiles(files, dropped, RandomFiles(new, seed))

    def _mark_model(self) -> None:
        DESCRIBED.set(self.blueprint.model, self.description.changes_as_json())
        if self.labels is not None:
            SCORING_PAD_ID.set(self.blueprint.model, self.description.scoring_pad_id)

    def _stored_head(self, description: Description) -> ScoreHead | None:
        if description.is_random_init:
            return None
        if self.adapter is not None and SCORE_WEIGHT in self.adapter.tensors.shapes:
            count, _ = self.adapter.tensors.shapes[SCORE_WEIGHT]
            return head_of_adapter(count, self.adapter.scorer, description.config)
        return head_of_config(description.config)

    def _build(self, plan: Plan) -> tuple[Description, Blueprint]:
        adapter_changes = None if self.adapter is None else self.adapter.changes
        description = Description(plan, self._named, self.base, adapter_changes)
        head = self._stored_head(description)
        if head is not None:
            description = description.as_scorer(head)
        check_wrapper(description.stored_config.config, plan.model, self.framework)
        blueprint = self._whole_blueprint(description, plan)
        if self.adapter is not None and description.wrapper_class is not None:
            self.adapter = for_wrapper(self.adapter, blueprint)
            self.vision = vision_for(self.adapter, TOWERS.of(blueprint.model), plan.model.vision)
        if self.adapter is not None:
            self.adapter = self.adapter.with_experts_of(blueprint.model)
        return description, self._without_towers(blueprint)

    def _whole_blueprint(self, description: Description, plan: Plan) -> Blueprint:
        """The model with all its parts. A wrapper is marked with its towers."""
        labels = None if description.score_head is None else description.score_head.labels
        arguments = (description.config, plan.seed, plan.model.trust_remote_code, labels)
        if self.framework != "torch":
            blueprint = self.model_backend.build(*arguments)
            if description.wrapper_class is not None:
                TOWERS.set(blueprint.model, Towers())
            return blueprint
        from meshwright_layers.models.torch import build
        from meshwright_layers.models.torch.towers import find_towers

        if description.wrapper_class is None:
            return build(*arguments, is_text_of_wrapper=not plan.model.wrapper)
        blueprint = build(*arguments, as_wrapper=True)
        model_class = type(blueprint.model)
        if model_class not in self._towers_by_class:
            self._towers_by_class[model_class] = find_towers(blueprint.model)
        TOWERS.set(blueprint.model, self._towers_by_class[model_class])
        return blueprint

    def _without_towers(self, blueprint: Blueprint) -> Blueprint:
        """The model without the towers that `vision` does not ask for."""
        towers = TOWERS.get(blueprint.model)
        if towers is None or self.framework != "torch":
            return blueprint
        from meshwright_layers.models.torch import without_towers

        absent = towers.paths if self.vision in (None, "off") else towers.for_audio
        needed = () if self.adapter is None else self.adapter.modules
        absent = tuple(path for path in absent if not any(is_within(module, [path]) for module in needed))
        return without_towers(blueprint, replace(towers, absent=absent))

    def _table_rows(self) -> dict[str, int]:
        """The number of rows of the embeddings and of the head, by their names."""
        shapes = self.blueprint.shapes
        return {name: shapes[f"{path}.weight"][0] for path, name in self.blueprint.by_token.items()}


def _children(model: Module) -> set[str]:
    """The first parts of the names of a model's weights."""
    return {name.partition(".")[0] for name in (*named_state(model).by_name, *tied_names(model))}


def _initial_std(config: Any) -> float:
    """The standard deviation with which transformers initializes a linear layer."""
    text = config.get_text_config()
    return float(getattr(text, "initializer_range", None) or getattr(text, "init_std", None) or 0.02)
