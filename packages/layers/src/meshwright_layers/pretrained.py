"""`Pretrained`: opens, builds, loads and saves the model that a plan names, the cheap steps first."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from meshwright import Plan, UsageError, prepare
from meshwright.modules import BASE, Module, backend
from meshwright.options import validate
from meshwright.preparation import apply_stages
from meshwright.runtime.process_group import current_group
from meshwright.runtime.run import active
from meshwright_layers.exporters import folders
from meshwright_layers.exporters.merged import MergedModel
from meshwright_layers.exporters.quantized import Written
from meshwright_layers.hf.adapter_loading import fill_adapter, load_weights
from meshwright_layers.hf.files.card import public_name
from meshwright_layers.hf.files.readme import write_other_readme
from meshwright_layers.hf.files.source import Source
from meshwright_layers.hf.gathering import ByName
from meshwright_layers.hf.lora_settings import with_trained_tokens
from meshwright_layers.hf.plan_completion import completed_plan, without_modules
from meshwright_layers.hf.prompting import GenerationDefaults, Prompting, token_ids
from meshwright_layers.hf.restacking import restacked
from meshwright_layers.hf.save_pretrained import ONLY_AS_ADAPTER, holds_codes
from meshwright_layers.hf.scoring import checked_labels
from meshwright_layers.hf.stored_model import StoredModel, find_sources
from meshwright_layers.hf.tokenizer_facts import TokenizerFacts
from meshwright_layers.hf.untrained import untrained_tokens
from meshwright_layers.hf.weights import Checkpoint
from meshwright_layers.keys import SCORING_PAD_ID
from meshwright_layers.models.calls import rotary_obstacle
from meshwright_layers.transforms.towers import why_no_images


class Pretrained:
    """Loads and saves a causal language model: from the Hub or a folder, as a PEFT adapter, or with random init.

    Creating it fetches only small files, unless the model is stored quantized. `model` is the prepared
    model, still without weights, and `load` streams those in::

        pretrained = Pretrained(Plan(model={"name": "distilbert/distilgpt2"}, lora={}))
        model = pretrained.load()
        ...
        pretrained.save("adapter")

    With `use_score_head`, or from the files of one, the model is a *scorer*: a reward model or a classifier. An
    image-text model is opened without its vision tower, unless `model.vision` or `use_images` asks for that.

    Args:
        plan: Its `[model]` says which model to open, and its other sections how to prepare it.
        trains: If false, the model's own weights are frozen, and so kept in the matmuls' dtype. Under mixed
            precision that halves their memory, and saves casting them for each token that is generated.
    """

    def __init__(self, plan: Plan, *, trains: bool = True) -> None:
        self._stored = StoredModel(plan)
        self._description = self._stored.description
        self._name = self._description.name
        self.framework = self._stored.framework
        self.config = self._description.config
        self.context = self._description.context
        self.fixed_rotary_length = self._description.fixed_rotary_length
        self.vocab_size: int = self.config.get_text_config().vocab_size
        self.has_rotary = bool(getattr(self.config.get_text_config(), "rope_parameters", None))
        self.device = backend(self.framework).find_device(plan.device) if active.run is None else active.run.device
        self.device_kind = backend(self.framework).kind_of(self.device)
        self.is_loaded = False
        if self._stored.vision != plan.model.vision:
            plan = plan.replace({"model.vision": self._stored.vision})
        self._plan = completed_plan(plan, self._stored)
        if self._description.is_random_init:
            self._stored.use_random_init(plan)
        # An adapter freezes its base anyway. Weights that are rounded at each use must not be rounded twice.
        is_fake_quantized = self.plan.section("quant") is not None and not holds_codes(self.plan)
        self._is_frozen = not trains and not is_fake_quantized and self.plan.lora is None

    @staticmethod
    def download(plan: Plan) -> None:
        """Download all that a model needs into the cache, for `model.offline`. It touches no device.

        Args:
            plan: Its `[model]` says which model.
        """
        base = find_sources(plan).base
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
        plan = with_trained_tokens(plan, self._stored)
        if self._is_prepared and plan.lora != self._plan.lora:
            raise UsageError("This model is prepared already. Change [lora] before the first use of model or load.")
        if plan.model.vision is None and self._stored.vision is not None:
            plan = plan.replace({"model.vision": self._stored.vision})
        if plan.model.vision != self._stored.vision:
            raise UsageError("model.vision cannot change once the model is opened. Call use_images, or open it anew.")
        self._plan = plan

    @property
    def labels(self) -> tuple[str, ...] | None:
        """The names of a scorer's scores. None for a language model."""
        return self._stored.labels

    @property
    def scoring_pad_id(self) -> int | None:
        """The padding token that a scorer is saved with. transformers scores a text's last token that is not this.

        It is a token that ends no document, if the tokenizer has one. A stored head keeps the one that it came with.
        None for a language model, and for a scorer with no such token.
        """
        return SCORING_PAD_ID.get(self._stored.blueprint.model)

    def use_score_head(self, labels: Sequence[str]) -> None:
        """Make the model a scorer: a linear layer `score` takes the place of its head, and always trains in full.

        Call it before the first use of `model` or `load`. A stored scorer keeps its head if it has the same labels, or
        if both have only one.

        Args:
            labels: The classes of a classifier, or one name for a reward model.
        """
        names = checked_labels(labels)
        if names == self.labels:
            return
        if self._is_prepared:
            raise UsageError(
                "This model is prepared already. Call use_score_head before the first use of model or load."
            )
        gone = self._stored.use_score_head(names, self.plan)
        self._description = self._stored.description
        self.config = self._description.config
        self._plan = without_modules(self.plan, gone)

    def use_images(self) -> None:
        """Let the model take images. If the plan leaves `model.vision` out, the tower is loaded, and frozen.

        Call it before the first use of `model` or `load`. The model then takes the outputs of `processor`.
        """
        options = self.plan.model
        if options.loads_towers:
            return
        if reason := why_no_images(options, self.framework, is_wrapper=self._stored.has_towers):
            raise UsageError(f"Images need a vision tower, and {reason}")
        if options.vision == "off":
            raise UsageError('Images need the vision tower, which model.vision = "off" leaves out. Remove the key.')
        if self._is_prepared:
            raise UsageError("This model is prepared already. Call use_images before the first use of model or load.")
        self._stored.use_images(self.plan)
        self._plan = self.plan.replace({"model.vision": self._stored.vision})

    @property
    def commit(self) -> str | None:
        """The commit of the base model on the Hub. None for a folder, and for a model that starts from a config."""
        return self._stored.commit

    def identity(self) -> str:
        """A cheap identifier of the weights: the base's commit or its folder's fingerprint, and then the adapter's."""
        identity = self.commit or self._checkpoint.files.fingerprint()
        if self._stored.base is not None and self._stored.base.subfolder is not None:
            identity += f"/{self._stored.base.subfolder}"
        if self._stored.adapter is not None:
            identity += f"+{self._stored.adapter.tensors.files.fingerprint()}"
        return identity

    def digests(self) -> dict[str, str]:
        """Hashes of the "config" and of the "weights".

        Unlike `identity`, it reads all of a folder's weights. The processes share that work.
        """
        group = current_group(self.framework)
        weights = self.commit or self._checkpoint.files.digest(group)
        if self._stored.adapter is not None:
            weights += f"+{self._stored.adapter.tensors.files.digest(group)}"
        return {"config": self._description.stored_config.digest(), "weights": weights}

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, with the plan's `model.tokenizer` and `model.add_tokens` applied."""
        return self._description.tokenizer

    @property
    def tokenizer_facts(self) -> TokenizerFacts:
        """What a cache of tokens must know of the tokenizer."""
        return TokenizerFacts.of(self.tokenizer)

    @property
    def processor(self) -> Any:
        """transformers' processor of an image-text model, around `tokenizer`."""
        return self._description.processor

    @property
    def generation_settings(self) -> dict[str, Any] | None:
        """The values of its generation_config.json, with the stop tokens of its fine-tuning. None if it has none."""
        return self._description.generation_settings

    @property
    def prompting(self) -> Prompting | None:
        """The prompt format that it was fine-tuned with, if that is known."""
        return self._description.generation_defaults.prompting

    def untrained(self, token_ids: Iterable[int]) -> tuple[int, ...]:
        """Those of the tokens whose embeddings the base never trained. It reads a few rows, and needs no `load`.

        Args:
            token_ids: The tokens to judge, such as those that end a reply.
        """
        ids = self._checked_ids(token_ids)
        if self._description.is_random_init or not ids:
            return ids
        return untrained_tokens(self._stored, ids)

    def remember(self, stop_tokens: Sequence[int], prompting: Mapping[str, Any]) -> None:
        """Record the stop tokens and prompt format of a fine-tuning, for generation and for all that is saved.

        Args:
            stop_tokens: The ids that end a trained reply. The tokens that stopped it before still do.
            prompting: `form` ("chat" or "text"), `system` (a message or None) and `template_variables`.
        """
        all_stop_tokens = token_ids(self._checked_ids(stop_tokens), self._description.generation_defaults.stop_tokens)
        self._description.generation_defaults = GenerationDefaults(
            stop_tokens=tuple(all_stop_tokens), prompting=validate(Prompting, prompting, "prompting")
        )
        if self._is_prepared:
            self._set_generation_config(self.model)

    def describe_training(self, facts: Mapping[str, Any] | None = None) -> None:
        """Give the model cards of all that is saved a section on the fine-tuning.

        Args:
            facts: The names of the `data` and `eval_data`, the `settings` by key, and the held-out `metrics`, each as
                its values before and after. By default, those that the model's files were saved with, if any.
        """
        description = self._description
        if facts is None:
            description.training = description.stored_training
        else:
            description.training = {"base": public_name(self._name), **facts}

    @property
    def training(self) -> dict[str, Any] | None:
        """What `describe_training` has recorded."""
        return self._description.training

    @cached_property
    def model(self) -> Module:
        """The prepared model. It has no weights until `load`."""
        stages = 1 if active.run is None else active.run.stages
        self._stored.blueprint = restacked(self._stored.blueprint, self.plan, stages)
        unprepared = self._stored.blueprint.model
        if self._is_frozen:
            backend(self.framework).set_trainable(unprepared, set())
        model = prepare(unprepared, self.plan)
        if hasattr(model, "name_or_path"):  # As from_pretrained leaves a transformers model.
            model.name_or_path = self._name
        self._set_generation_config(model)
        if self._stored.model_backend.sees_future(model):
            raise UsageError(f"In {self._name}, a token sees later ones, so it is no causal language model. Name one.")
        return model

    def outline(self, *, has_bf16: bool) -> Module:
        """A separate model for the memory planner: the parameters' shapes and dtypes, found with no probe.

        Args:
            has_bf16: Whether the device that is planned for computes in bf16.
        """
        pp = getattr(self.plan.section("mesh"), "pp", 1)
        blueprint = restacked(self._stored.new_blueprint(self._description, self.plan), self.plan, pp)
        stages = ("towers", "quantization", "adapters", "precision")
        return apply_stages(blueprint.model, self.plan, stages, has_bf16=has_bf16)

    def fetch(self) -> None:
        """Download the weights, if they are not at hand, and check them against the model."""
        _ = self._checkpoint

    def cannot_pack(self) -> str | None:
        """Why this model cannot keep apart the documents of a packed sequence. None if it can."""
        return self._stored.model_backend.cannot_pack(self.model)

    def cannot_share_prefix(self, longest: int | None = None) -> str | None:
        """Why this model cannot take `branch_ids`, by which several answers share one prompt. None if it can.

        Args:
            longest: The most tokens of a prompt with one answer. By default, the model's context. It matters only
                where the rotary frequencies follow the length.
        """
        if reason := self._stored.model_backend.cannot_share_prefix(self.model):
            return reason
        if (longest or self.context or math.inf) > self.fixed_rotary_length:
            return rotary_obstacle(self.fixed_rotary_length)
        return None

    def cannot_read_out(self) -> str | None:
        """Why this model cannot take `readout`, which needs a dense head and plain logits. None if it can."""
        return self._stored.model_backend.cannot_read_out(self.model)

    def load(self) -> Module:
        """Load the weights into `model`, on the plan's device, and return it in evaluation mode."""
        module_backend = backend(self.framework)
        model = self.model
        # Only a PyTorch model has buffers to load.
        load_buffer = getattr(self._stored.model_backend, "load_buffer", module_backend.assign)
        load_weights(self._checkpoint, self._stored.adapter, self.plan, self.device, load_buffer)
        module_backend.move(model, self.device)
        model.eval()
        if self.plan.lora is not None:
            BASE.set(model, replace(BASE.of(model), name=self._name, revision=self.commit))
        self.is_loaded = True
        return model

    def save(self, folder: str | Path, *, chat_template: str | None = None, trained: ByName | None = None) -> None:
        """Save the LoRA adapter in PEFT's format, or without [lora] the whole model in f32, with its tokenizer.

        Args:
            folder: A new or empty folder.
            chat_template: A chat template to save in place of the tokenizer's own.
            trained: Reads the trainable parameters from elsewhere, such as a checkpoint, as `trained(name, slices)`.
                With it, no `load` is needed first.
        """
        if not self.is_loaded and trained is None:
            raise UsageError("This model has no weights to save. Call load first.")
        if self.plan.lora is None and holds_codes(self.plan):
            raise UsageError(ONLY_AS_ADAPTER)
        checkpoint = self._unrounded_checkpoint()
        folders.save_trained(
            self._stored, checkpoint, self.plan, Path(folder), chat_template=chat_template, trained=trained
        )

    def save_description(self, folder: Path, chat_template: str | None = None, usage: str | None = None) -> None:
        """Save the config and the tokenizer, beside weights of another format.

        Args:
            folder: A folder that exists.
            chat_template: As in `save`.
            usage: For a model card, the Markdown that says how to load those weights.
        """
        self._description.write_tokenizer(folder, chat_template)
        self._description.write_config(folder, "float32")
        self._description.write_generation_defaults(folder)
        if usage is not None:
            write_other_readme(folder, self._name, usage)

    def save_quantized(self, folder: str | Path) -> Written:
        """Quantize the stored weights to the format of [quant] and save them, a tensor at a time. It needs no `load`.

        Args:
            folder: A new or empty folder.

        Returns:
            The sizes before and after, and each weight's quantization error.
        """
        if self._stored.adapter is not None or self.plan.lora is not None:
            raise UsageError("An adapter cannot be quantized. Export it as a merged model, and quantize that.")
        if self._stored.is_quantized:
            raise UsageError(f"{self._name} is quantized already. Name the original model.")
        if not holds_codes(self.plan):
            raise UsageError("save_quantized needs a plan with [quant], in which train is false.")
        return folders.save_quantized(self._stored, self._checkpoint, self.plan, Path(folder))

    def export_merged(
        self,
        folder: str | Path,
        *,
        base: Literal["trained", "original"] = "trained",
        dtype: str = "float32",
        chat_template: str | None = None,
        trained: ByName | None = None,
    ) -> None:
        """Merge the LoRA adapter into its base, and save a plain Hugging Face model. It needs no `load` first.

        Args:
            folder: A new or empty folder.
            base: "trained" is the base that the adapter saw: quantized, if it was, and dequantized again.
                "original" is the base as its files have it.
            dtype: "float32", "bfloat16" or "float16". The default is f32 because a small update vanishes in bf16.
            chat_template: As in `save`.
            trained: As in `save`.
        """
        if dtype not in ("float32", "bfloat16", "float16"):
            raise UsageError(f"dtype must be float32, bfloat16 or float16, not {dtype}.")
        folders.save_merged(
            self._stored,
            self._checkpoint_to_merge(base, trained),
            self.plan,
            Path(folder),
            dtype=dtype,
            as_quantized=base == "trained",
            chat_template=chat_template,
            trained=trained,
        )

    def merged(
        self,
        *,
        base: Literal["trained", "original"] = "trained",
        chat_template: str | None = None,
        trained: ByName | None = None,
    ) -> MergedModel:
        """The model that `export_merged` would write, to be read a tensor at a time, as for another file format.

        Args:
            base: As in `export_merged`.
            chat_template: As in `save`.
            trained: As in `save`.
        """
        checkpoint = self._checkpoint_to_merge(base, trained)
        return folders.merged_model(
            self._stored, checkpoint, as_quantized=base == "trained", chat_template=chat_template, trained=trained
        )

    def _checkpoint_to_merge(self, base: str, trained: ByName | None) -> Checkpoint:
        if base not in ("trained", "original"):
            raise UsageError(f"base must be trained or original, not {base}.")
        if base == "original" and self.plan.lora is None:
            raise UsageError(
                f"{self._name} is a whole model and no adapter, so it has no original base. Drop that option."
            )
        if not self.is_loaded and trained is None:
            fill_adapter(self._checkpoint, self._stored.adapter, self.plan, self.device)
        return self._unrounded_checkpoint()

    @property
    def _is_prepared(self) -> bool:
        return "model" in vars(self)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        model = self.model  # First, since preparing it may replace the blueprint.
        description = self._description
        adapter = self._stored.adapter
        new_ids = () if description.is_random_init else description.new_ids
        is_resized = adapter is not None and "vocab_size" in adapter.changes.get("config", {})
        for_model = self._stored.tensors(self.plan.seed)
        checkpoint = Checkpoint(
            self._name, self._stored.files, for_model, self._stored.blueprint, model, new_ids, is_resized
        )
        checkpoint.check()
        if adapter is not None:
            adapter.check_base(checkpoint.files)
        return checkpoint

    def _unrounded_checkpoint(self) -> Checkpoint:
        if self._is_frozen:
            raise UsageError("With trains=False the weights may have been rounded. To save them, open it without that.")
        return self._checkpoint

    def _checked_ids(self, tokens: Iterable[int]) -> tuple[int, ...]:
        """The ids, each once. All must be in the vocabulary."""
        ids = tuple(dict.fromkeys(map(int, tokens)))
        vocab = self.vocab_size
        if unknown := [token for token in ids if not 0 <= token < vocab]:
            raise UsageError(
                f"{self._name} has {vocab} tokens, and none with the id {unknown[0]}. Check its tokenizer."
            )
        return ids

    def _set_generation_config(self, model: Module) -> None:
        if getattr(model, "generation_config", None) is None:
            return
        settings = self.generation_settings
        if settings is not None:
            model.generation_config = type(model.generation_config).from_dict(settings)
