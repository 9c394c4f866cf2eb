"""`bench finetune --documents`: a dataset's examples, packed for Meshwright and unpacked again for the baselines."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from meshwright import Plan, UsageError, start
from meshwright.arrays import Array
from meshwright_train.bench.processes import Config
from meshwright_train.finetune.data.batches import IGNORE_INDEX, Batch

#: The forms in which a baseline can take a step's documents.
PADDED = "padded"
ONE_AT_A_TIME = "one at a time"


def write_batches(config: Config, plan: Plan) -> None:
    """Read, tokenize and pack the dataset as `meshwright train` does, and store a batch for each step."""
    from meshwright_train.finetune.job import Job

    plan = plan.replace({"data.train": config["data"], "data.longest": config["seq_len"], "data.shuffle": True})
    with start(plan):
        job = Job(plan, "train")
        if job.plan.objective.name != "sft":
            raise UsageError(f"--documents takes chats, prompts or texts, and {config['data']} has other examples.")
        if not job.packs:
            reason = job.pretrained.cannot_pack() or "its rotary frequencies follow a row's length"
            raise UsageError(f"--documents times packed rows, which this model cannot take, because {reason}.")
        batches = itertools.islice(job.rows["train"].batches(config["rows"]), config["steps"])
        filled = [batch.padded(config["rows"], copies=False) for batch in batches]
    np.save(_batches_file(config), [[batch.input_ids, batch.labels, batch.segment_ids] for batch in filled])


def read_batches(config: Config) -> Iterator[Batch]:
    """The packed batch of each step."""
    return (Batch(*arrays) for arrays in np.load(_batches_file(config)))


def unpacked(batch: Batch, form: str) -> list[Batch]:
    """The micro-batches of a packed batch's documents, with a row for each document, padded on the right.

    Args:
        batch: A packed batch.
        form: `PADDED` for one micro-batch, as long as the longest document, or `ONE_AT_A_TIME` for no padding.

    >>> ids = np.array([[5, 6, 7, 0]])
    >>> [each.input_ids.tolist() for each in unpacked(Batch(ids, ids, np.array([[1, 2, 2, 0]])), PADDED)]
    [[[5, 0], [6, 7]]]
    """
    documents = [
        (input_ids[segment_ids == segment], labels[segment_ids == segment])
        for input_ids, labels, segment_ids in zip(batch.input_ids, batch.labels, batch.segment_ids, strict=True)
        for segment in range(1, segment_ids.max() + 1)
    ]
    groups = [documents] if form == PADDED else [[document] for document in documents]
    return [_collate(group) for group in groups]


def _collate(documents: list[tuple[Array, Array]]) -> Batch:
    shape = len(documents), max(len(tokens) for tokens, _ in documents)
    batch = Batch(np.zeros(shape, np.int32), np.full(shape, IGNORE_INDEX, np.int32), np.zeros(shape, np.int32))
    for row, (tokens, labels) in enumerate(documents):
        batch.input_ids[row, : len(tokens)] = tokens
        batch.labels[row, : len(tokens)] = labels
        batch.segment_ids[row, : len(tokens)] = 1
    return batch


def _batches_file(config: Config) -> Path:
    return Path(config["scratch"], "batches.npy")
