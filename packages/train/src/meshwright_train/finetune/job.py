"""What the commands share: a plan's model and datasets, checked in the order that fails soonest."""

import itertools
import logging
import operator
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any, cast

from meshwright import Plan, Run, UsageError, report
from meshwright.errors import listing
from meshwright.runtime.run import active
from meshwright_layers import Pretrained
from meshwright_layers.hf.tokenizer_facts import TokenizerFacts
from meshwright_layers.known_model import KnownModel
from meshwright_train.finetune import defaults, images
from meshwright_train.finetune.checkpoints import REFERENCE_KEY, WEIGHTS_KEY
from meshwright_train.finetune.data.corpus import RULES, Corpus
from meshwright_train.finetune.data.dataset import Dataset, Layout
from meshwright_train.finetune.data.documents import EncoderRecipe
from meshwright_train.finetune.data.example_dataset import ExampleDataset
from meshwright_train.finetune.data.image_tokens import ImageEncoder, ImagesFoundError
from meshwright_train.finetune.data.pieces import Share
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.data.records import escape_controls
from meshwright_train.finetune.data.templates import read_template
from meshwright_train.finetune.fitting import MESH, MICRO_BATCH, find_open_keys, fit_to_memory, restart_on_mesh
from meshwright_train.finetune.objective_choice import label_names, set_up_head, with_objective
from meshwright_train.finetune.objectives import ReferenceObjective
from meshwright_train.finetune.online.prompts import PromptCorpus, PromptDataset
from meshwright_train.finetune.other_models import (
    check_context,
    check_same_tokens,
    download_models,
    open_reward_models,
    open_teacher,
    plan_for,
)
from meshwright_train.finetune.prediction.questions import Questioner
from meshwright_train.finetune.sources import checked_sources, open_readers, origin_of, origins_of

_RECURRENT_OPS = ("gated_delta_rule", "short_convolution")
_REPEATED_PROMPTS = {
    "preference": "A pair's prompt is computed twice",
    "prompt": "A prompt is computed for each answer",
}
_log = logging.getLogger("meshwright.train")


class Job:
    """A plan's model, still without weights, and its tokenized data.

    Args:
        plan: The user's plan.
        *keys: Which data to read: "train", "eval" or both. The plan must name the first.
        chosen: What an earlier start of the run chose for its open keys, which may be nothing. Unless it is None, the
            open keys are fitted to the free memory. If that takes another mesh, another run becomes the active one.
        is_new: Whether the run has stored nothing yet. Only then is it chosen which tokens' embeddings train.
        trained_with: For a model that has been trained, its run's [objective].
        reference: For such a model, the sections of a plan for its run's reference.
        stored_digests: For a run that resumes, the entries of its identity that are digests of its data.
        known: For a job that only prepares its data. It stands for the model, unless the objective needs more of that.

    Attributes:
        plan: The plan with everything filled in that the model, the data or the machine decided.
        pretrained: The model.
        teacher: The objective's teacher, if it has one.
        reward_models: The objective's reward models, by their names in the plan.
        chat_template: The template that replaces the model's own, if the plan names one.
        open_keys: The keys that the user's plan left to the command.
        habits: How the training data are prompted, which the trained model remembers. Only if "train" is the first key.
        readers: By key, the readers of its sources.
        datasets: By key, its dataset.
        rows: By key, the dataset's sequences or examples.
        packs: Whether documents without images may share a sequence.
        image_encoder: If the data have images, what prepares them.
        pad_id: The padding token.
        longest_document: No position reaches this.
    """

    def __init__(
        self,
        plan: Plan,
        *keys: str,
        chosen: Mapping[str, Any] | None = None,
        is_new: bool = False,
        trained_with: Mapping[str, Any] | None = None,
        reference: Mapping[str, Any] | None = None,
        stored_digests: Mapping[str, str] | None = None,
        known: KnownModel | None = None,
    ) -> None:
        main_origin = origin_of(plan, keys[0])
        if main_origin is None:
            raise UsageError(f"No data is named. Pass --data, or set data.{keys[0]} in the plan.")
        open_model = cache(partial(Pretrained, plan))
        main_readers = open_readers(plan, main_origin)
        plan = with_objective(plan, main_readers, lambda: (known or open_model()).labels, trained_with)
        plan, readers = checked_sources(plan, keys, main_readers)
        origins = origins_of(plan, keys)
        self.readers = {key: readers[origin] for key, origin in origins.items()}
        self.chat_template = read_template(plan)

        is_known = known is not None and plan.objective.output == "log_probs" and plan.objective.example != "prompt"
        self.pretrained = cast(Pretrained, known) if is_known else open_model()
        self.teacher = open_teacher(plan, self.pretrained)
        self.reward_models = open_reward_models(plan)
        self._reference = reference
        self._stored_digests = stored_digests or {}
        self.image_encoder: ImageEncoder | None = None
        corpora = self._tokenize(plan, readers)
        all_corpora = list(itertools.chain(*corpora.values()))

        is_training = keys[0] == "train"
        images.refuse_unused_keys(plan, corpora["train"] if is_training else None, all_corpora)
        set_up_head(self.pretrained, plan.objective, corpora["train"] if is_training else None)
        labels = label_names(self.pretrained, plan.objective, all_corpora)
        self.pretrained.plan = defaults.choose_lengths(self.pretrained, plan, corpora[main_origin])
        if is_training and not is_known:
            self._set_up_training(plan, corpora["train"], is_new=is_new)
        self._fit(plan, all_corpora, chosen)
        self.plan = self.pretrained.plan
        self.packs = self._can_pack(corpora.values())

        self.datasets: dict[str, Dataset] = {}
        for key, origin in origins.items():
            self.datasets[key] = self._dataset(key, origin, corpora[origin], labels)
            if key == origin or origin not in origins:  # Sources that serve two keys are warned of once.
                _warn_about_data(self.datasets[key])
        self.rows = {key: dataset.sequences for key, dataset in self.datasets.items()}

    def open_reference(self) -> Pretrained | None:
        """The objective's reference, still without weights. None if that is the model itself, or if it has none."""
        plan = self._reference_plan(self.plan)
        if plan is None:
            return None
        # Its weights are then kept in the dtype that the model's own are.
        reference = Pretrained(plan, trains=self.plan.lora is None)
        check_same_tokens(reference, self.pretrained, "The reference")
        check_context(reference, self.longest_document, "The reference")
        return reference

    def other_identities(self) -> dict[str, Any]:
        """What a run's identity has of the teacher, the reference and reward models, which the plan only names."""
        if self.reward_models:
            return {"the reward models' weights": [model.digests()["weights"] for model in self.reward_models.values()]}
        if self.teacher is not None:
            return {"the teacher's weights": self.teacher.digests()["weights"]}
        if not isinstance(self.plan.objective, ReferenceObjective):
            return {}
        reference = self.open_reference()
        return {REFERENCE_KEY: reference and reference.digests()["weights"]}

    def agreed_inputs(self, run: Run) -> dict[str, str]:
        """The digests of what the plan only names: the weights and the data. Every process must call it.

        Raises:
            UsageError: If this process has found other ones than rank 0.
        """
        digests = {WEIGHTS_KEY: self.pretrained.identity()}
        digests |= {data_digest_key(key): _short_digest(dataset) for key, dataset in self.datasets.items()}
        on_rank_zero = run.broadcast(digests)
        if differing := [name for name, digest in on_rank_zero.items() if digests.get(name) != digest]:
            raise UsageError(
                f"Rank {run.rank} and rank 0 differ in {listing(differing)}. Give every host the same files."
            )
        return digests

    def _tokenize(self, plan: Plan, readers: Mapping[str, list[Reader]]) -> dict[str, list[Corpus]]:
        """What can fail sooner comes first: the sequence length, and with several processes the download."""
        pretrained = self.pretrained
        seq_len = defaults.choose_seq_len(plan.data.seq_len, pretrained)
        found = {
            "objective": plan.objective.model_dump(exclude_unset=True),
            "data.eval": plan.data.eval,
            "data.seq_len": seq_len,
        }
        pretrained.plan = pretrained.plan.replace(found)
        # Before any collective, which a long download would time out. The model must not be prepared yet.
        if active.run is not None and active.run.size > 1:
            download_models(plan)

        tokenizer_facts = pretrained.tokenizer_facts
        self.pad_id = _pad_id(tokenizer_facts, pretrained.vocab_size)

        if plan.objective.example == "prompt":
            new_questioner = partial(Questioner, pretrained, plan, self.chat_template)
            return {
                origin: [PromptCorpus(reader, new_questioner()) for reader in readers[origin]] for origin in readers
            }

        def corpora() -> dict[str, list[Corpus]]:
            settings = self.chat_template, pretrained.vocab_size, plan.data, self.image_encoder
            encoder = EncoderRecipe(lambda: pretrained.tokenizer, tokenizer_facts.digest, *settings)
            processes = plan.data.processes
            return {origin: [Corpus(reader, encoder, processes) for reader in readers[origin]] for origin in readers}

        try:
            return corpora()
        except ImagesFoundError as found:
            first_place = found.args[0]
        self.image_encoder = images.set_up_images(pretrained, first_place)
        return corpora()

    def _fit(self, user_plan: Plan, corpora: list[Corpus], chosen: Mapping[str, Any] | None) -> None:
        """Fill in the open keys of the model's plan."""
        pretrained = self.pretrained
        run = active.run
        self.open_keys = find_open_keys(user_plan, run)
        self.longest_document = defaults.longest_document(pretrained.plan, corpora)
        if self.teacher is not None:
            check_context(self.teacher, self.longest_document, "objective.teacher")
        self._choose_micro_batch_size(self.longest_document, run)
        if chosen is None or run is None:
            return
        max_length = defaults.max_padded_length(pretrained.plan, corpora)
        pixel_values = max(corpus.images.most_pixel_values if corpus.images else 0 for corpus in corpora)
        others = [self.teacher] if self.teacher else list(self.reward_models.values())
        pretrained.plan = fit_to_memory(pretrained, run, self.open_keys, chosen, max_length, others, pixel_values)
        if MESH in self.open_keys:
            restart_on_mesh(run, pretrained.plan)

    def _dataset(self, key: str, origin: str, corpora: list[Corpus], labels: Sequence[str]) -> Dataset:
        layout = partial(_layout, self.plan, key, origin, self.pad_id)
        if self.plan.objective.example == "prompt":
            return PromptDataset(corpora, layout(pack=False), key)
        if self.plan.objective.example != "text":
            return ExampleDataset(corpora, layout(pack=False), key, labels)
        if not self.packs or images.has_images(corpora):
            return Dataset(corpora, layout(pack=False))
        packed = Dataset(corpora, layout(pack=True))
        if not self._stored_digests or _short_digest(packed) in self._stored_digests.values():
            return packed
        unpacked = Dataset(corpora, layout(pack=False))
        if not self._began_unpacked(unpacked):
            return packed
        if key == "train":
            _log.info("This run began with a row for each document, and goes on so.")
        return unpacked

    def _began_unpacked(self, unpacked: Dataset) -> bool:
        """Whether the stored run began when its model could not be packed."""
        if data_digest_key("train") in self._stored_digests:
            return _short_digest(unpacked) in self._stored_digests.values()
        # Under older rules the tokens may have been others. No version that had those could pack a hybrid.
        details = (note.detail for note in report(self.pretrained.model).notes if note.changed)
        is_hybrid = any(op in detail for detail in details for op in _RECURRENT_OPS)
        return is_hybrid or _short_digest(unpacked) in self._stored_digests.values()

    def _reference_plan(self, plan: Plan) -> Plan | None:
        if not isinstance(plan.objective, ReferenceObjective):
            return None
        if plan.objective.reference is not None:
            return plan_for(plan, {"name": plan.objective.reference})
        if self._reference is not None:
            others = {name: section for name, section in self._reference.items() if name != "model"}
            return plan_for(plan, self._reference["model"]).replace(others)
        return None

    def _can_pack(self, corpora: Collection[list[Corpus]]) -> bool:
        """It prepares the models, and says what they cannot do."""
        is_text = self.plan.objective.example == "text"
        why_not = (
            self._rotary_obstacle(self.plan.data.seq_len if is_text else self.longest_document)
            or self.pretrained.cannot_pack()
        )
        subject = "this model"
        if why_not is None and self.teacher is not None:
            why_not = self.teacher.cannot_pack()
            subject = "the teacher"
        if not self.plan.data.pack:
            return False
        if any(map(images.has_images, corpora)):
            _log.info("Each document gets its own row: data with images are not packed.")
            if all(map(images.has_images, corpora)):
                return False
        if why_not:
            _log.warning("Each document gets its own row: %s cannot be packed, because %s.", subject, why_not)
            return False
        repeated = _REPEATED_PROMPTS.get(self.plan.objective.example)
        if repeated and (reason := self.pretrained.cannot_share_prefix(self.longest_document)):
            _log.warning("%s: this model cannot share it, because %s.", repeated, reason)
        return True

    def _set_up_training(self, user_plan: Plan, corpora: list[Corpus], *, is_new: bool) -> None:
        prompting = reduce(operator.or_, (corpus.prompting for corpus in corpora))
        self.habits = prompting.habits()
        if image_options := self.pretrained.plan.data.image_options:
            self.habits["prompting"]["image_options"] = image_options
        names_train_tokens = user_plan.lora is not None and "train_tokens" in user_plan.lora.model_fields_set
        if is_new and not names_train_tokens and self.pretrained.labels is None:
            defaults.train_unlearnt_end_tokens(self.pretrained, prompting.end_tokens)
        defaults.lower_default_lr(self.pretrained)
        self.pretrained.remember(**self.habits)

    def _choose_micro_batch_size(self, max_length: int, run: Run | None) -> None:
        """Put the largest size that is worth taking into the model's plan."""
        pretrained = self.pretrained
        on_cpu = pretrained.device_kind == "cpu"
        batch_shards = 1 if run is None else run.batch_shards
        length_shards = 1 if run is None else run.length_shards
        plan = pretrained.plan
        group_tokens = 0
        if plan.objective.example == "prompt":
            group_tokens = max_length + (plan.objective.samples - 1) * plan.generate.max_new_tokens
        size = defaults.choose_micro_batch_size(
            plan,
            batch_shards,
            length_shards,
            on_cpu=on_cpu,
            stages=1 if run is None else run.stages,
            group_tokens=group_tokens,
        )
        if reason := self._rotary_obstacle(max_length):
            limit = self._fixed_rotary_length
            if pretrained.plan.objective.example == "preference":
                raise UsageError(f"This model cannot take long pairs: {reason}. Set data.longest = {limit}.")
            if length_shards > 1:
                raise UsageError(
                    f"mesh.sp cannot split this model's rows: {reason}. Use 1, or a data.seq_len of {limit}."
                )
            if size > 1:
                _log.warning("Rows are computed one at a time, because %s.", reason)
            size = 1
            self.open_keys = [key for key in self.open_keys if key != MICRO_BATCH]
        pretrained.plan = pretrained.plan.replace({MICRO_BATCH: size})

    @property
    def _fixed_rotary_length(self) -> float:
        return min(model.fixed_rotary_length for model in (self.pretrained, self.teacher) if model is not None)

    def _rotary_obstacle(self, length: int) -> str | None:
        """Why the rotary embedding forbids to pack, batch or split sequences of this length, if it does."""
        limit = self._fixed_rotary_length
        if limit >= length:
            return None
        return f"beyond {limit} tokens its rotary frequencies follow the longest document in a batch"


def data_digest_key(key: str, rules: int = RULES) -> str:
    """The name of a dataset's digest in a run's identity. Only digests of the same rules are compared.

    Args:
        key: "train" or "eval".
        rules: The version of the rules that turn examples into tokens.
    """
    return f"the rows of data.{key}" if rules == 1 else f"the rows of data.{key} by rules {rules}"


def check_trainable(plan: Plan) -> None:
    """Refuse a plan that quantizes the weights and leaves nothing to train."""
    quant = plan.section("quant")
    if quant is not None and not quant.train and plan.lora is None:
        raise UsageError(
            "Quantized weights cannot be trained. Add [lora], as with --set lora.rank=16, or keep dense weights that "
            "are rounded in each pass with --set quant.train=true, or remove [quant]. To train all weights of a model "
            "that is stored quantized, use --set model.dequantize=true."
        )


def _short_digest(dataset: Dataset) -> str:
    return str(dataset.digest[:16])


def _pad_id(tokenizer: TokenizerFacts, vocab_size: int) -> int:
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return next(token for token in candidates if token is not None and token < vocab_size)


def _layout(plan: Plan, key: str, origin: str, pad_id: int, *, pack: bool) -> Layout:
    weights = tuple(source.weight for source in plan.data.sources(key) if source.weight)
    is_split = origin == "train" and plan.data.held_out is not None
    return Layout(
        plan.data.seq_len,
        pad_id,
        pack=pack,
        shuffle_seed=plan.seed if plan.data.shuffle and key == "train" else None,
        weights=weights or None,
        share=Share(plan.data.held_out, is_held=key == "eval") if is_split else None,
        longest=plan.data.longest,
    )


def _warn_about_data(dataset: Dataset) -> None:
    """Log what the readers have noted, and the examples that were truncated or dropped."""

    lack = "no room for an answer" if isinstance(dataset, PromptDataset) else "no target"

    def warn(problem: str, count: int, total: int, first_place: str) -> None:
        _log.warning(
            "%s %s: %d of %d rows. The first is %s.", problem, dataset.limit, count, total, escape_controls(first_place)
        )

    for corpus, tally in zip(dataset.corpora, dataset.tallies, strict=True):
        for sentence in corpus.notes.sentences():
            without_name = sentence.replace(f"{corpus.name}, ", "")
            _log.warning("%s", escape_controls(f"{corpus.name}: {without_name}"))
        if tally.cut:
            warn("Cut short at", tally.cut, tally.records, tally.first_cut[0])
        if tally.dropped:
            warn(f"Dropped for having {lack} within", tally.dropped, tally.records, tally.first_dropped[0])
        if tally.equal:
            warn("Dropped for having two equal answers within", tally.equal, tally.records, tally.first_equal[0])
