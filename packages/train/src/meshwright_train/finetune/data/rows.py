"""Rows of documents, and the batches that a run takes from them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from meshwright.arrays import Array
from meshwright.runtime.seeds import generator
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.data.packing import group

IGNORE = -100


def padded_length(length: int, seq_len: int, longest: int | None) -> int:
    """`seq_len`, doubled until it holds the length, so that a run has few shapes.

    >>> [padded_length(length, 512, 3000) for length in (7, 513, 2049)]
    [512, 1024, 3000]
    """
    return min(seq_len << max(0, (length - 1) // seq_len).bit_length(), longest or seq_len)


@dataclass(frozen=True)
class Batch:
    """Three (rows, length) arrays. Labels are unshifted, and padding is segment 0."""

    input_ids: Array
    labels: Array
    segment_ids: Array

    @property
    def targets(self) -> Array:
        """The label that each position predicts."""
        return np.pad(self.labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE)

    @property
    def target_count(self) -> int:
        return int((self.labels != IGNORE).sum())

    @property
    def token_count(self) -> int:
        return int((self.segment_ids != 0).sum())

    def padded(self, rows: int, *, copies: bool) -> "Batch":
        """With rows that have no labels added, up to that many: padding, or `copies` of the last row."""
        if rows == len(self.labels):
            return self
        more = ((0, rows - len(self.labels)), (0, 0))
        ids, segments = (
            np.pad(x, more, "edge") if copies else np.pad(x, more) for x in (self.input_ids, self.segment_ids)
        )
        return Batch(ids, np.pad(self.labels, more, constant_values=IGNORE), segments)

    def cut(self, rows: Array | slice, width: int) -> "Batch":
        return Batch(*(x[rows, :width] for x in vars(self).values()))

    def split(self, rows: int) -> list["Batch"]:
        return [Batch(*(x[at : at + rows] for x in vars(self).values())) for at in range(0, len(self.labels), rows)]


@dataclass(frozen=True)
class Rows:
    """A data set's rows. They are packed once, so every epoch has the same rows and the same length."""

    rows: Sequence[list[Document]]
    seq_len: int
    pad_id: int
    shuffle_seed: int | None
    #: If set, a row may be one example of up to so many tokens, and its batch is then wider than `seq_len`.
    longest: int | None = None

    @classmethod
    def of(
        cls, documents: list[Document], seq_len: int, pad_id: int, *, pack: bool, shuffle_seed: int | None
    ) -> "Rows":
        order = None if shuffle_seed is None else generator(shuffle_seed, "packing")
        groups = group([len(document.tokens) for document in documents], seq_len, order, pack=pack)
        return cls([[documents[index] for index in each] for each in groups], seq_len, pad_id, shuffle_seed)

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Sequence[int] | Array) -> Batch:
        rows = [self.rows[index] for index in indices]
        first_lengths = (len(documents[0].tokens) for documents in rows)
        width = padded_length(max(first_lengths, default=0), self.seq_len, self.longest)
        batch = Batch(*(np.full((len(rows), width), fill, np.int32) for fill in (self.pad_id, IGNORE, 0)))
        for row, documents in enumerate(rows):
            end = 0
            for segment, document in enumerate(documents, 1):
                place = row, slice(end, end := end + len(document.tokens))
                batch.input_ids[place], batch.segment_ids[place] = document.tokens, segment
                batch.labels[place] = np.where(document.trained, document.tokens, IGNORE)
        return batch

    def epoch(self, number: int, batch_size: int, start: int = 0) -> Iterator[Batch]:
        """Every row from `start`, in an order that depends on the seed and the epoch. The last batch may be short."""
        order = np.arange(len(self))
        if self.shuffle_seed is not None:
            order = generator(self.shuffle_seed, f"epoch {number}").permutation(len(self))
        return (self.batch(order[at : at + batch_size]) for at in range(start, len(order), batch_size))

    def batches(self, batch_size: int, taken: int = 0) -> Iterator[Batch]:
        """Without end, after the first `taken` rows of all epochs."""
        first, start = divmod(taken, len(self))
        epochs = (self.epoch(number, batch_size, start * (number == first)) for number in itertools.count(first))
        return itertools.chain.from_iterable(epochs)
