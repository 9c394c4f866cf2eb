"""Finds and opens the sources of a plan's training and held-out data."""

import itertools
from collections.abc import Iterable

from meshwright import Plan
from meshwright_train.finetune.data.options import Source
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.data.records import Notes

# Sources that are smaller than this in all have their first examples checked before the model is read.
_EARLY_CHECK_BYTES = 2**22
_EARLY_CHECK_EXAMPLES = 2000


def origin_of(plan: Plan, key: str) -> str | None:
    """The key of [data] whose sources the "train" or "eval" data come from. None if there are no such data.

    With `data.held_out`, the "eval" data come from "train".
    """
    if getattr(plan.data, key) is not None:
        return key
    if plan.data.held_out is not None and plan.data.train is not None:
        return "train"
    return None


def origins_of(plan: Plan, keys: Iterable[str]) -> dict[str, str]:
    """The `origin_of` each key that has data."""
    origins = {key: origin_of(plan, key) for key in keys}
    return {key: origin for key, origin in origins.items() if origin is not None}


def open_reader(plan: Plan, key: str, source: Source) -> Reader:
    """A reader of one source of "train" or "eval".

    A folder or a glob leaves out what a run writes. One of training data leaves out the held-out files too.
    """
    excluded = [path for path in (plan.out, plan.checkpoint.folder) if path is not None]
    if key == "train":
        excluded += [held_out.path for held_out in plan.data.sources("eval")]
    return Reader(source, excluded, for_evaluation=key == "eval", example=plan.objective.example)


def suggested_example(plan: Plan, key: str) -> str:
    """The kind of example that the first source of "train" or "eval" looks like."""
    return open_reader(plan, key, plan.data.sources(key)[0]).suggested_example()


def open_checked_readers(plan: Plan, key: str) -> list[Reader]:
    """The readers of a key's sources. Small files are read at once, since a mistake there is the quickest to find."""
    readers = [open_reader(plan, key, source) for source in plan.data.sources(key)]
    total_bytes = sum(file.size for reader in readers for file in reader.files)
    if total_bytes < _EARLY_CHECK_BYTES:
        for reader in readers:
            for _ in itertools.islice(reader.records(Notes()), _EARLY_CHECK_EXAMPLES):
                pass
    return readers


def with_validation_split(plan: Plan, train_readers: list[Reader]) -> Plan:
    """The plan with the validation files among the training data as `data.eval`, if there are any."""
    sources = [reader.source.model_copy(update={"weight": None}) for reader in train_readers if reader.has_validation]
    return plan.replace({"data.eval": sources}) if sources else plan
