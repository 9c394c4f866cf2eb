"""What the commands share: a plan's model and data, checked in the order that fails soonest."""

import itertools
import logging
import operator
from collections import Counter
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any

import numpy as np

from meshwright import Plan, Run, UsageError
from meshwright.errors import listing
from meshwright.modules import backend
from meshwright.runtime.run import active
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.corpus import RULES, Corpus
from meshwright_train.finetune.data.dataset import Dataset, Layout
from meshwright_train.finetune.data.documents import Encoder
from meshwright_train.finetune.data.options import Source
from meshwright_train.finetune.data.pieces import Share, example_lengths
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.data.records import Notes, inert
from meshwright_train.finetune.data.rows import padded_length
from meshwright_train.finetune.data.templates import read_template
from meshwright_train.finetune.fitting import MESH, MICRO_BATCH, fitted, open_keys, restarted

_log = logging.getLogger("meshwright.train")
_SEQ_LEN = 512
_QUICKLY_READ_BYTES = 2**22
_QUICKLY_READ_RECORDS = 2000
# The longest rows that are chosen for packing, and the longest example, whatever the model's context.
_LONGEST_PACKED = 4096
_LONGEST = 2**24
# Tokens in a micro-batch, where the plan does not say.
_CPU_TOKENS = 1024
_ACCELERATOR_TOKENS = 4096


class Job:
    """The model, still without weights, and the data under the plan's keys "train" and "eval".

    The first key must be set. `plan` has everything filled in that the model or the machine decided. Given what a run
    has `chosen` before, which may be nothing, the plan's `open_keys` are fitted to the free memory. Another mesh
    then makes another run the active one. Only a run that `is_new` chooses which tokens' rows train.
    """

    def __init__(self, plan: Plan, *keys: str, chosen: Mapping[str, Any] | None = None, is_new: bool = False) -> None:
        if origin_of(plan, keys[0]) is None:
            raise UsageError(f"No data is named. Pass --data, or set data.{keys[0]} in the plan.")
        readers = {origin_of(plan, keys[0]): _readers(plan, str(origin_of(plan, keys[0])))}
        if "eval" in keys and origin_of(plan, "eval") is None:
            plan = with_validation(plan, readers["train"])
        origins = {key: origin for key in keys if (origin := origin_of(plan, key))}
        readers |= {origin: _readers(plan, origin) for origin in origins.values() if origin not in readers}
        self.readers = {key: readers[origin] for key, origin in origins.items()}
        self.chat_template = read_template(plan)
        self.pretrained = pretrained = Pretrained(plan)
        config = pretrained.config.get_text_config()
        tokenizer = pretrained.tokenizer
        run = active.run
        pretrained.plan = pretrained.plan.replace({"data.seq_len": choose_seq_len(plan.data.seq_len, pretrained)})
        if run is not None and run.size > 1:  # Before any collective, which a long download would time out.
            pretrained.fetch()
        encoder = Encoder(tokenizer, self.chat_template, config.vocab_size, plan.data)
        corpora = {key: [Corpus(each, encoder, plan.data.processes) for each in own] for key, own in readers.items()}
        widest = _choose_lengths(pretrained, plan, corpora[origins[keys[0]]], [*itertools.chain(*corpora.values())])
        if keys[0] == "train":
            learnt = reduce(operator.or_, (corpus.prompting for corpus in corpora["train"]))
            self.habits = learnt.habits()
            is_open = is_new and "train_tokens" not in getattr(plan.lora, "model_fields_set", ())
            _choose_what_trains(pretrained, learnt.end_tokens if is_open else ())
            pretrained.remember(**self.habits)
        self.open_keys = open_keys(plan, run)
        no_packing = self._choose_micro_batch(widest, run)
        if chosen is not None and run is not None:
            pretrained.plan = fitted(pretrained, run, self.open_keys, chosen, widest)
            if MESH in self.open_keys:
                restarted(run, pretrained.plan)
        self.plan = plan = pretrained.plan
        no_packing = no_packing or pretrained.cannot_pack()
        if plan.data.pack and no_packing:
            _log.warning("Each document gets its own row: this model cannot be packed, because %s.", no_packing)
        pad_id = next(
            i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if i is not None and i < config.vocab_size
        )
        self.data: dict[str, Dataset] = {}
        for key, origin in origins.items():
            weights = tuple(source.weight for source in plan.data.sources(key) if source.weight)
            is_split = origin == "train" and plan.data.held_out is not None
            layout = Layout(
                plan.data.seq_len,
                pad_id,
                pack=plan.data.pack and not no_packing,
                shuffle_seed=plan.seed if plan.data.shuffle and key == "train" else None,
                weights=weights or None,
                share=Share(plan.data.held_out, is_held=key == "eval") if is_split else None,
                longest=plan.data.longest,
            )
            self.data[key] = Dataset(corpora[origin], layout)
            if key == origin or origin not in origins:
                _warn(self.data[key])
        self.rows = {key: dataset.rows for key, dataset in self.data.items()}

    def _choose_micro_batch(self, widest: int, run: Run | None) -> str | None:
        """The largest that is worth taking. It gives the reason if the model's rotary embedding forbids packing."""
        pretrained = self.pretrained
        plan = self.pretrained.plan
        on_cpu = backend(pretrained.framework).kind_of(pretrained.device) == "cpu"
        batch_shards, length_shards = (1, 1) if run is None else (run.batch_shards, run.length_shards)
        micro = choose_micro_batch(plan, batch_shards, length_shards, on_cpu=on_cpu)
        limit = pretrained.fixed_rotary_length
        reason = f"beyond {limit} tokens its rotary frequencies follow the longest document in a batch"
        if limit < widest:
            if length_shards > 1:
                raise UsageError(
                    f"mesh.sp cannot split this model's rows: {reason}. Use 1, or a data.seq_len of {limit}."
                )
            if micro > 1:
                _log.warning("Rows are computed one at a time, because %s.", reason)
            micro = 1
            self.open_keys = [key for key in self.open_keys if key != MICRO_BATCH]
        pretrained.plan = plan.replace({MICRO_BATCH: micro})
        return reason if limit < plan.data.seq_len else None

    def agreed_inputs(self, run: Run) -> dict[str, str]:
        """Identifies what the plan only names. Every process must have found the same."""
        inputs = {"the model's weights": self.pretrained.identity()}
        inputs |= {rows_key(key): dataset.digest[:16] for key, dataset in self.data.items()}
        if differing := [name for name, value in run.broadcast(inputs).items() if inputs.get(name) != value]:
            raise UsageError(
                f"Rank {run.rank} and rank 0 differ in {listing(differing)}. Give every host the same files."
            )
        return inputs


def rows_key(key: str, rules: int = RULES) -> str:
    """The name of a digest in a run's identity. Only those of the same rules are compared."""
    return f"the rows of data.{key}" if rules == 1 else f"the rows of data.{key} by rules {rules}"


def with_validation(plan: Plan, readers: list[Reader]) -> Plan:
    """With the validation files among the training data as `data.eval`, if there are any."""
    sources = [reader.source.model_copy(update={"weight": None}) for reader in readers if reader.has_validation]
    return plan.replace({"data.eval": sources}) if sources else plan


def _choose_lengths(pretrained: Pretrained, stated: Plan, first: list[Corpus], corpora: list[Corpus]) -> int:
    """Sets `data.seq_len` and `data.longest` in the model's plan, and gives the length of the widest row.

    Without a stated length, rows hold nine in ten examples of the `first` sources, and no example is cut that the
    model's context holds.
    """
    seq_len = pretrained.plan.data.seq_len
    longest = stated.data.longest
    if stated.data.seq_len is None:
        longest = longest or min(pretrained.context or _LONGEST, _LONGEST)
        lengths, counts = np.array(sorted(sum(map(example_lengths, first), Counter()).items()) or [(1, 1)]).T
        usual = int(lengths[np.searchsorted(counts.cumsum(), int(0.9 * (counts.sum() - 1)), "right")])
        seq_len = padded_length(usual, min(seq_len, longest), min(longest, _LONGEST_PACKED))
    elif longest is not None and longest < seq_len:
        raise UsageError(f"data.longest = {longest} is less than data.seq_len = {seq_len}. Raise it, or remove it.")
    if longest is not None:
        choose_seq_len(longest, pretrained)
    pretrained.plan = pretrained.plan.replace({"data.seq_len": seq_len, "data.longest": longest})
    found = max((length for corpus in corpora for length in example_lengths(corpus)), default=0) if longest else 0
    return padded_length(found, seq_len, longest)


def _choose_what_trains(pretrained: Pretrained, end_tokens: Collection[int]) -> None:
    """An adapter alone could not learn to give an end token whose rows the base never trained."""
    plan = pretrained.plan
    if plan.lora is not None and end_tokens:
        if "targets" in plan.lora.model_fields_set:  # A wrong name is refused before any weights are fetched.
            pretrained.outline(has_bf16=True)
        if tokens := pretrained.untrained(sorted(end_tokens)):
            names = inert(listing(pretrained.tokenizer.convert_ids_to_tokens(list(tokens))))
            _log.info("The base has not learnt %s, which ends a reply, so its embeddings train too.", names)
            pretrained.plan = plan.replace({"lora.train_tokens": [*plan.lora.train_tokens, *tokens]})
    if plan.lora is None and plan.model.from_config is None and "lr" not in plan.optimizer.model_fields_set:
        pretrained.plan = plan.replace({"optimizer.lr": plan.optimizer.lr / 10})


def origin_of(plan: Plan, key: str) -> str | None:
    """The key whose sources the "train" or "eval" data come from. None if there are no such data."""
    if getattr(plan.data, key) is not None:
        return key
    return "train" if plan.data.held_out is not None and plan.data.train is not None else None


def reader_of(plan: Plan, key: str, source: Source) -> Reader:
    """A folder or a glob of training data leaves the held-out files out, and any leaves out what a run writes."""
    apart = [place for place in (plan.out, plan.checkpoint.folder) if place is not None]
    apart += [each.path for each in plan.data.sources("eval")] * (key == "train")
    return Reader(source, apart, for_evaluation=key == "eval")


def _readers(plan: Plan, key: str) -> list[Reader]:
    """Small files are read before the model is, since a mistake there is the quickest to find."""
    readers = [reader_of(plan, key, source) for source in plan.data.sources(key)]
    if sum(file.size for reader in readers for file in reader.files) < _QUICKLY_READ_BYTES:
        for reader in readers:
            for _ in itertools.islice(reader.records(Notes()), _QUICKLY_READ_RECORDS):
                pass
    return readers


def _warn(dataset: Dataset) -> None:
    for corpus, tally in zip(dataset.corpora, dataset.tallies, strict=True):
        for sentence in corpus.notes.sentences():
            _log.warning("%s", inert(f"{corpus.name}: {sentence.replace(f'{corpus.name}, ', '')}"))
        for count, places, what in (
            (tally.cut, tally.first_cut, "Cut short at"),
            (tally.dropped, tally.first_dropped, "Dropped for having no target within"),
        ):
            if count:
                message = "%s %s: %d of %d rows. The first is %s."
                _log.warning(message, what, dataset.limit, count, tally.records, inert(places[0]))


def check_trainable(plan: Plan) -> None:
    if (quant := plan.section("quant")) is not None and not quant.train and plan.lora is None:
        raise UsageError(
            "Quantized weights cannot be trained. Add [lora], as with --set lora.rank=16, or keep dense weights that "
            "are rounded in each pass with --set quant.train=true, or remove [quant]."
        )


def choose_micro_batch(plan: Plan, batch_shards: int, length_shards: int, *, on_cpu: bool) -> int:
    """The rows that a device computes at a time, which are never more than its share of a step."""
    tokens = (_CPU_TOKENS if on_cpu else _ACCELERATOR_TOKENS) * length_shards
    return int(
        min(plan.data.micro_batch_size or max(1, tokens // plan.data.seq_len), -(-plan.data.batch_size // batch_shards))
    )


def choose_seq_len(asked: int | None, pretrained: Pretrained) -> int:
    config = pretrained.config.get_text_config()
    context = pretrained.context
    if context is None:
        return asked or _SEQ_LEN
    if asked is not None and asked > context:
        if not getattr(config, "rope_parameters", None):
            raise UsageError(
                f"data.seq_len = {asked} is more than this model's {context} positions. Use {context} or less."
            )
        message = "data.seq_len = %d is more than the %d positions that this model was trained for. model.context "
        _log.warning(
            message + "would make the result's config say so, and [rotary] would stretch them.", asked, context
        )
    return asked or min(_SEQ_LEN, context)
