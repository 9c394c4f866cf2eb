"""The model that a plan names: opened, built, loaded and saved in steps, the cheap ones first."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from meshwright import Plan, UsageError, prepare
from meshwright.files.atomic import atomic_folder
from meshwright.modules import BASE, Module, backend, linear_sites
from meshwright.options import validate
from meshwright.preparation import apply_stages
from meshwright.registry import registry
from meshwright.runtime.process_group import current_group
from meshwright.runtime.run import active
from meshwright_layers.exporters.merged import merged_reader
from meshwright_layers.exporters.quantized import Written, write_quantized
from meshwright_layers.hf.description import Description
from meshwright_layers.hf.files.adapter import Adapter, write_adapter
from meshwright_layers.hf.files.readme import write_readme
from meshwright_layers.hf.files.record import read_record, write_record
from meshwright_layers.hf.files.source import Source
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.hf.gathering import ByName, Reader, write_once
from meshwright_layers.hf.prompting import Habits, Prompting, token_ids
from meshwright_layers.hf.quantized.planning import is_stored_quantized, section_for
from meshwright_layers.hf.quantized.reading import QuantizedFiles
from meshwright_layers.hf.random_files import RandomFiles
from meshwright_layers.hf.save_pretrained import ONLY_AS_ADAPTER, holds_codes
from meshwright_layers.hf.untrained import blank_rows
from meshwright_layers.hf.weights import Checkpoint
from meshwright_layers.keys import DESCRIBED
from meshwright_layers.models import Blueprint
from meshwright_layers.transforms.lora import A, B, fresh_values
from meshwright_layers.transforms.lora.tokens import row_paths

_log = logging.getLogger("meshwright.layers")


class Pretrained:
    """A causal language model from the Hub or a folder, a PEFT adapter with its base, or a fresh one.

    Creating it fetches only small files, unless the model is stored quantized. `model` is the prepared
    model, still without weights, and `load` streams those in::

        pretrained = Pretrained(Plan(model={"name": "distilbert/distilgpt2"}, lora={}))
        model = pretrained.load()
        ...
        pretrained.save("adapter")

    With `trains=False` the model's own weights are frozen, and so kept in the products' dtype. Under mixed
    precision that halves their memory, and saves casting them for each token that is generated.
    """

    def __init__(self, plan: Plan, *, trains: bool = True) -> None:
        options = plan.model
        self._source, adapter, self._base = _find(plan)
        self.framework = plan.choose_framework()
        self._adapter = adapter
        self._half: Any = import_module(f"meshwright_layers.models.{self.framework}")
        described = Description(plan, self._source, self._base, adapter.changes if adapter else None)
        self._blueprint: Blueprint = self._half.build(described.config, plan.seed, options.trust_remote_code)
        if adapter is not None:
            shapes = self._blueprint.shapes
            tables = {name: shapes[f"{path}.weight"][0] for path, name in self._blueprint.by_token.items()}
            self._adapter = adapter.resized(tables)
            if self._adapter is not adapter:
                described = Description(plan, self._source, self._base, self._adapter.changes)
                self._blueprint = self._half.build(described.config, plan.seed, options.trust_remote_code)
        self._description = described
        self.config = described.config
        self.context = described.context
        self._name = described.name
        self.fixed_rotary_length = described.fixed_rotary_length
        self._is_stored_quantized = not described.is_fresh and is_stored_quantized(self._name, described.stored)
        self.device = backend(self.framework).find_device(plan.device) if active.run is None else active.run.device
        DESCRIBED.set(self._blueprint.model, described.record())
        settings: dict[str, Any] = {"framework": self.framework, "model.dropout": options.dropout or 0.0}
        if "precision" in registry().names("sections") and plan.precision is None:
            settings["precision"] = {}
        if adapter is not None:
            adapter.check_names(self._blueprint.model)
            settings["lora"] = adapter.lora_section(plan.lora)
        elif described.is_fresh:
            if plan.lora is not None or holds_codes(plan):
                raise UsageError(
                    "A model that starts from a config has no weights that [lora] or [quant] could freeze. Remove "
                    "those sections, or set quant.train = true."
                )
            self._files = RandomFiles(self._half.initial_values(self._blueprint.model, plan.seed), plan.seed)
        elif plan.lora is not None and described.new_ids:  # Or the new tokens could not be learnt.
            ends = self._blueprint.by_token.values()
            settings["lora.train_modules"] = tuple(dict.fromkeys((*plan.lora.train_modules, *ends)))
        record = {} if self._base is None or described.is_fresh else read_record(self._base)
        asked = plan.section("quant")
        recorded = adapter.quant if adapter else record.get("quant")
        if self._is_stored_quantized:
            assert isinstance(self._files, QuantizedFiles)
            asked = asked or (Plan(quant=recorded).quant if adapter and recorded else None)
            settings["quant"] = section_for(self._files, self._blueprint, asked)
        elif recorded and asked is None:
            settings["quant"] = recorded
        self._plan = plan.replace(settings)
        self.is_loaded = False
        # An adapter freezes its base anyway. Weights that are rounded at each use must not be rounded twice.
        rounds = self.plan.section("quant") is not None and not holds_codes(self.plan)
        self._is_frozen = not (trains or rounds) and self.plan.lora is None

    @staticmethod
    def download(plan: Plan) -> None:
        """Put all that the plan's model needs into the cache, for `model.offline`. It touches no device."""
        *_, base = _find(plan)
        if base is not None and plan.model.name is not None:
            base.weight_files()
        if plan.model.tokenizer is not None:
            Source.find(plan.model.tokenizer, "main", plan.model)

    @property
    def plan(self) -> Plan:
        """The given plan, completed: the framework, the precision ("auto"), the dropout (0), and the [lora] and [quant]
        that the files were made with.

        `lora.train_tokens` may be changed until `model` is first used. An adapter's own tokens stay among them.
        """
        return self._plan

    @plan.setter
    def plan(self, plan: Plan) -> None:
        if self._adapter is not None and plan.lora is not None:
            plan = plan.replace({"lora.train_tokens": [*self._adapter.lora["train_tokens"], *plan.lora.train_tokens]})
        if "model" in vars(self) and plan.lora != self._plan.lora:
            raise UsageError("This model is prepared already. Change [lora] before the first use of model or load.")
        self._plan = plan

    @property
    def commit(self) -> str | None:
        """The commit of the base model on the Hub. None for a folder, and for a model that starts from a config."""
        return None if self._base is None or self._description.is_fresh else self._base.commit

    def identity(self) -> str:
        """Changes with the weights: the commit, or a folder's fingerprint, and then the adapter's."""
        base = self.commit or self._checkpoint.files.fingerprint()
        return base if self._adapter is None else f"{base}+{self._adapter.tensors.files.fingerprint()}"

    def digests(self) -> dict[str, str]:
        """Of the config and of the weights. Unlike `identity`, it reads all of a folder, shared among the processes."""
        config = self._description.stored
        peers = current_group(self.framework)
        config = {key: value for key, value in config.items() if key not in ("transformers_version", "_name_or_path")}
        weights = self.commit or self._checkpoint.files.digest(peers)
        return {
            "config": hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16],
            "weights": weights if self._adapter is None else f"{weights}+{self._adapter.tensors.files.digest(peers)}",
        }

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, with the plan's `model.tokenizer` and `model.add_tokens` applied."""
        return self._description.tokenizer

    @property
    def generation_settings(self) -> dict[str, Any] | None:
        """The values of its generation_config.json, with the stop tokens of its tuning. None if it has none."""
        return self._description.generation_settings

    @property
    def prompting(self) -> Prompting | None:
        """The form, system message and template variables that it was tuned with, if those are known."""
        return self._description.habits.prompting

    def untrained(self, token_ids: Iterable[int]) -> tuple[int, ...]:
        """Those of the tokens whose rows the base never trained. It reads a few rows, and needs no `load`.

        A row at its random first values cannot be told from a trained one. So a token that was added to the tokenizer
        counts as untrained unless the base stops at it.

        Args:
            token_ids: the tokens to judge, such as those that end a reply.
        """
        described = self._description
        ids = self._known(token_ids)
        if described.is_fresh or not ids:
            return ids
        added = set(self.tokenizer.added_tokens_decoder)
        found = set(described.new_ids) | (added - set(described.base_stop_tokens))
        stored = self._blueprint.map_files(self._files.shapes).by_live
        names = [piece.name for path in self._blueprint.by_token for piece in stored.get(f"{path}.weight", ())]
        for name in names:
            rows = self._files.shapes[name][0]
            found |= {token for token in ids if token >= rows}
            if doubtful := [token for token in ids if token not in found]:
                found |= blank_rows(self._files, name, doubtful, {*added, *range(len(self.tokenizer), rows)})
        return tuple(token for token in ids if token in found)

    def remember(self, stop_tokens: Sequence[int], prompting: Mapping[str, Any]) -> None:
        """Note how the model is tuned, for generation with this object and with all that is saved from it.

        Args:
            stop_tokens: the ids that end a trained reply. The tokens that stopped it before still do.
            prompting: `form` ("chat" or "text"), `system` (a message or None) and `template_variables`.
        """
        described = self._description
        stops = token_ids(self._known(stop_tokens), described.habits.stop_tokens)
        described.habits = Habits(stop_tokens=tuple(stops), prompting=validate(Prompting, prompting, "prompting"))
        if "model" in vars(self):
            self._set_generation_config(self.model)

    @cached_property
    def model(self) -> Module:
        """The prepared model. It has no weights until `load`."""
        if self._is_frozen:
            backend(self.framework).set_trainable(self._blueprint.model, set())
        model = prepare(self._blueprint.model, self.plan)
        if hasattr(model, "generation_config"):  # As from_pretrained leaves a transformers model.
            model.name_or_path = self._name
        self._set_generation_config(model)
        if self._half.sees_future(model):
            raise UsageError(f"In {self._name}, a token sees later ones, so it is no causal language model. Name one.")
        return model

    def outline(self, *, has_bf16: bool) -> Module:
        """A model of its own for a planner: the parameters' shapes and dtypes, found with no probe."""
        bare = self._half.build(self.config, self.plan.seed, self.plan.model.trust_remote_code).model
        return apply_stages(bare, self.plan, ("quantization", "adapters", "precision"), has_bf16=has_bf16)

    def fetch(self) -> None:
        """Download the weights, if they are not at hand, and check them against the model."""
        self._checkpoint  # noqa: B018

    def cannot_pack(self) -> str | None:
        """Why this model cannot keep apart the documents of a packed row. None if it can."""
        reason: str | None = self._half.cannot_pack(self.model)
        return reason

    def load(self) -> Module:
        """Fill `model` from the checkpoint, on the plan's device, and return it in evaluation mode."""
        framework = backend(self.framework)
        model = self.model
        self._checkpoint.load(self.device, getattr(self._half, "load_buffer", framework.assign))
        self._load_adapter()
        framework.move(model, self.device)
        model.eval()
        if self.plan.lora is not None:
            BASE.set(model, replace(BASE.of(model), name=self._name, revision=self.commit))
        self.is_loaded = True
        return model

    def save(self, folder: str | Path, *, chat_template: str | None = None, trained: ByName | None = None) -> None:
        """Write the adapter in PEFT's format, or without [lora] the model in f32, with its tokenizer.

        `trained(name, slices)` may give the parameters that train, as a checkpoint does. Then it needs no `load`.
        """
        if not self.is_loaded and trained is None:
            raise UsageError("This model has no weights to save. Call load first.")
        if self.plan.lora is None and holds_codes(self.plan):
            raise UsageError(ONLY_AS_ADAPTER)
        checkpoint = self._unrounded_checkpoint()

        def write(read: Reader) -> None:
            with atomic_folder(Path(folder)) as scratch:
                self._description.write_tokenizer(scratch, chat_template)
                quant = self.plan.section("quant")
                if self.plan.lora is None:
                    self._description.write_config(scratch, "float32")
                    checkpoint.write(scratch, lambda tensor, at: read(checkpoint.path_of(tensor), at), "float32")
                    if quant is not None:
                        write_record(scratch, quant)
                    self._description.write_habits(scratch)
                    return
                fingerprint = None if self.commit else checkpoint.files.fingerprint()
                write_adapter(
                    self.model, quant, scratch, read, base=self._name, commit=self.commit, fingerprint=fingerprint
                )
                self._description.write_habits(scratch)
                write_readme(
                    scratch,
                    self.model,
                    self._name,
                    self.commit,
                    quant,
                    is_stored_quantized=self._is_stored_quantized,
                    trusts_code=self.plan.model.trust_remote_code,
                )

        write_once(self.model, write, trained)

    def save_description(self, folder: Path, chat_template: str | None = None) -> None:
        """Write the config and the tokenizer, beside weights of another format."""
        self._description.write_tokenizer(folder, chat_template)
        self._description.write_config(folder, "float32")
        self._description.write_habits(folder)

    def save_quantized(self, folder: str | Path) -> Written:
        """Write the files' weights in the format of [quant], a tensor at a time. It needs no `load`."""
        if self._adapter is not None or self.plan.lora is not None:
            raise UsageError("An adapter cannot be quantized. Export it as a merged model, and quantize that.")
        if self._is_stored_quantized:
            raise UsageError(f"{self._name} is quantized already. Name the original model.")
        if not holds_codes(self.plan):
            raise UsageError("save_quantized needs a plan with [quant], in which train is false.")
        with atomic_folder(Path(folder)) as scratch:
            self._description.write_tokenizer(scratch, None)
            self._description.write_config(scratch, None)
            written = write_quantized(self._checkpoint, self.plan.quant, scratch)
            self._description.write_habits(scratch)
            return written

    def export_merged(
        self,
        folder: str | Path,
        *,
        base: Literal["trained", "original"] = "trained",
        dtype: str = "float32",
        chat_template: str | None = None,
        trained: ByName | None = None,
    ) -> None:
        """Write a plain Hugging Face model, with the adapter merged in. It needs no `load` first.

        The "trained" base is the one that the adapter saw: quantized, if it was, and dequantized again.
        The default dtype is f32 because a small update vanishes in bf16. `trained` is as in `save`.
        """
        if base not in ("trained", "original") or dtype not in ("float32", "bfloat16", "float16"):
            raise UsageError("base must be trained or original, and dtype float32, bfloat16 or float16.")
        if base == "original" and self.plan.lora is None:
            raise UsageError(
                f"{self._name} is a whole model and no adapter, so it has no original base. Drop that option."
            )
        if not self.is_loaded and trained is None:
            self._load_adapter()
        checkpoint = self._unrounded_checkpoint()
        scale = self.plan.lora and self.plan.lora.scale

        def write(read: Reader) -> None:
            with atomic_folder(Path(folder)) as scratch:
                self._description.write_tokenizer(scratch, chat_template)
                self._description.write_config(scratch, dtype)
                known = trained is not None
                merged = merged_reader(checkpoint, read, scale, as_quantized=base == "trained", knows_all=known)
                checkpoint.write(scratch, merged, dtype)
                self._description.write_habits(scratch)

        write_once(self.model, write, trained)

    def _known(self, tokens: Iterable[int]) -> tuple[int, ...]:
        ids = tuple(dict.fromkeys(map(int, tokens)))
        vocab = self.config.get_text_config().vocab_size
        if strays := [token for token in ids if not 0 <= token < vocab]:
            raise UsageError(f"{self._name} has {vocab} tokens, and none with the id {strays[0]}. Check its tokenizer.")
        return ids

    def _set_generation_config(self, model: Module) -> None:
        if hasattr(model, "generation_config") and (settings := self.generation_settings) is not None:
            model.generation_config = type(model.generation_config).from_dict(settings)

    def _unrounded_checkpoint(self) -> Checkpoint:
        if self._is_frozen:
            raise UsageError("With trains=False the weights may have been rounded. To save them, open it without that.")
        return self._checkpoint

    def _load_adapter(self) -> None:
        framework = backend(self.framework)
        model = self.model
        for path, table in row_paths(model).items():
            rows = self._checkpoint.read_rows(f"{table.path}.weight", self.plan.lora.train_tokens)
            framework.fill(model, path, rows.__getitem__, self.device)
        if self._adapter is not None:
            self._adapter.load_into(model, self.device)
        elif self.plan.lora is not None:
            for site in (site for site in linear_sites(model) if A in site.layout.parameters):
                for role, value in zip((A, B), fresh_values(site, self.plan.lora.rank, self.plan.seed), strict=True):
                    framework.fill(model, site.path_of(role), value.__getitem__, self.device)

    @cached_property
    def _files(self) -> TensorFiles:
        assert self._base is not None
        files = TensorFiles(self._base.weight_files())
        if not self._is_stored_quantized:
            return files
        return QuantizedFiles(self._name, files, read_record(self._base).get("quant"))

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        new_ids = () if self._description.is_fresh else self._description.new_ids
        is_resized = self._adapter is not None and "vocab_size" in self._adapter.changes.get("config", {})
        checkpoint = Checkpoint(self._name, self._files, self._blueprint, self.model, new_ids, is_resized)
        checkpoint.check()
        if self._adapter is not None:
            self._adapter.check_base(checkpoint.files)
        return checkpoint


def _find(plan: Plan) -> tuple[Source | None, Adapter | None, Source | None]:
    """What the plan names, the adapter that this may be, and the model that has the config and any weights."""
    from transformers import CONFIG_MAPPING

    if (options := plan.model).origin is None:
        raise UsageError("No model is named. Pass --model, or set model.name or model.from_config in the plan.")
    if options.name is None:
        if options.origin not in CONFIG_MAPPING and not Path(options.origin).is_file():
            source = Source.find(options.origin, options.revision, options)
            return source, None, source
        if options.revision != "main":
            raise UsageError(
                f'model.revision = "{options.revision}" is for a model on the Hub, and model.from_config is a family '
                "or a file. Remove the key."
            )
        return None, None, None
    if options.from_config is not None:
        _log.warning("model.from_config has no effect, since model.name has weights and a config of its own.")
    source = Source.find(options.name, options.revision, options)
    adapter = Adapter.find(source)
    return source, adapter, source if adapter is None else Source.find(adapter.base, adapter.revision, options)
