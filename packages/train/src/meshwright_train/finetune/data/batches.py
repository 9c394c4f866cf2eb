"""Packed sequences of documents, and the batches that a run takes from them."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from meshwright.arrays import Array
from meshwright.runtime.seeds import generator
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.data.packing import group_documents

#: The label of a token that the loss mask leaves out.
IGNORE_INDEX = -100
_B = TypeVar("_B", covariant=True)


def padded_length(length: int, seq_len: int, longest: int | None) -> int:
    """The length to which a sequence is padded: `seq_len`, doubled until it is enough, so that a run has few shapes.

    Args:
        length: The sequence's number of tokens.
        seq_len: The usual sequence length.
        longest: The limit of the result. Without one, that is `seq_len`.

    >>> [padded_length(length, 512, 3000) for length in (7, 513, 2049)]
    [512, 1024, 3000]
    """
    doublings = max(0, (length - 1) // seq_len).bit_length()
    return min(seq_len << doublings, longest or seq_len)


@dataclass(frozen=True)
class Batch:
    """A batch of sequences, as three arrays of the shape (sequences, length).

    Attributes:
        input_ids: The tokens.
        labels: The same tokens, unshifted, with -100 for those that are not trained.
        segment_ids: Each token's document, counted from 1 in each sequence. Padding is segment 0.
        images: If any sequence has images, an array of objects with each one's `DocumentImages`, or None.
    """

    input_ids: Array
    labels: Array
    segment_ids: Array
    images: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def targets(self) -> Array:
        """The shifted labels: the one that each position predicts."""
        return np.pad(self.labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE_INDEX)

    @property
    def target_count(self) -> int:
        """How many tokens are trained."""
        return int((self.labels != IGNORE_INDEX).sum())

    @property
    def token_count(self) -> int:
        """How many tokens are not padding."""
        return int((self.segment_ids != 0).sum())

    def padded(self, batch_size: int, *, copies: bool) -> "Batch":
        """Pad the batch with sequences that have no labels.

        Args:
            batch_size: How many sequences the result has.
            copies: Whether the new sequences are copies of the last one, and not all padding.
        """
        if batch_size == len(self.labels):
            return self
        padding = ((0, batch_size - len(self.labels)), (0, 0))

        def pad(array: Array) -> Array:
            return np.pad(array, padding, "edge" if copies else "constant")

        images = self.images
        if images is not None:
            images = np.append(images, [images[-1] if copies else None] * (batch_size - len(images)))
        labels = np.pad(self.labels, padding, constant_values=IGNORE_INDEX)
        return Batch(pad(self.input_ids), labels, pad(self.segment_ids), images)

    def cut(self, selection: Array | slice, length: int) -> "Batch":
        """Select some sequences, and truncate them.

        Args:
            selection: An index into the batch's first axis.
            length: How many tokens of each are kept.
        """
        return self._index(selection, length)

    def split(self, micro_batch_size: int) -> list["Batch"]:
        """Split the batch into micro-batches.

        Args:
            micro_batch_size: How many sequences each has. The last may have fewer.
        """
        starts = range(0, len(self.labels), micro_batch_size)
        return [self._index(slice(start, start + micro_batch_size)) for start in starts]

    def _index(self, selection: Array | slice, length: int | None = None) -> "Batch":
        index = selection, slice(length)
        images = None if self.images is None else self.images[selection]
        return Batch(self.input_ids[index], self.labels[index], self.segment_ids[index], images)


class Epochs(ABC, Generic[_B]):
    """What a run takes its batches from: a dataset's sequences or its examples, in each epoch's order."""

    shuffle_seed: int | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: Sequence[int] | Array) -> _B:
        """Collate a batch."""

    def epoch(self, number: int, batch_size: int, start: int = 0) -> Iterator[_B]:
        """The batches of one epoch, in an order that depends only on the seed and the epoch.

        Args:
            number: Which epoch, counted from 0.
            batch_size: How many sequences or examples a batch has. The last may have fewer.
            start: How many of those to skip.
        """
        if self.shuffle_seed is None:
            order = np.arange(len(self))
        else:
            order = generator(self.shuffle_seed, f"epoch {number}").permutation(len(self))
        return (self.batch(order[first : first + batch_size]) for first in range(start, len(order), batch_size))

    def batches(self, batch_size: int, taken: int = 0) -> Iterator[_B]:
        """The batches of one epoch after another, without end.

        Args:
            batch_size: How many sequences or examples a batch has. An epoch's last may have fewer.
            taken: How many of those to skip, counted over all epochs, as on a resume.
        """
        first_epoch, start = divmod(taken, len(self))
        epochs = (
            self.epoch(number, batch_size, start if number == first_epoch else 0)
            for number in itertools.count(first_epoch)
        )
        return itertools.chain.from_iterable(epochs)


@dataclass(frozen=True)
class PackedSequences(Epochs[Batch]):
    """A dataset's sequences. They are packed once, so every epoch has the same ones and the same length.

    Attributes:
        seq_len: The sequence length.
        pad_id: The padding token.
        shuffle_seed: Seeds each epoch's order. Without it, every epoch has the stored order.
        longest: If set, a sequence may be one example of up to so many tokens. Its batch is then wider than `seq_len`.
    """

    #: The documents of each sequence.
    documents: Sequence[list[Document]]
    seq_len: int
    pad_id: int
    shuffle_seed: int | None
    longest: int | None = None

    @classmethod
    def of(
        cls, documents: list[Document], seq_len: int, pad_id: int, *, pack: bool, shuffle_seed: int | None
    ) -> "PackedSequences":
        """Pack documents in memory, as a dataset does on disk.

        Args:
            documents: The documents, of at most `seq_len` tokens each.
            seq_len: The sequence length.
            pad_id: The padding token.
            pack: Whether documents share a sequence.
            shuffle_seed: Seeds the packing and each epoch's order. Without it, the documents keep their order.
        """
        rng = None if shuffle_seed is None else generator(shuffle_seed, "packing")
        groups = group_documents([len(document.tokens) for document in documents], seq_len, rng, pack=pack)
        return cls([[documents[index] for index in group] for group in groups], seq_len, pad_id, shuffle_seed)

    def __len__(self) -> int:
        return len(self.documents)

    def batch(self, indices: Sequence[int] | Array) -> Batch:
        """Collate some sequences into a batch.

        Args:
            indices: Which sequences.
        """
        sequences = [self.documents[index] for index in indices]
        # Only a document that is alone in its sequence can be longer than `seq_len`.
        longest_first = max((len(documents[0].tokens) for documents in sequences), default=0)
        shape = len(sequences), padded_length(longest_first, self.seq_len, self.longest)
        input_ids = np.full(shape, self.pad_id, np.int32)
        labels = np.full(shape, IGNORE_INDEX, np.int32)
        segment_ids = np.full(shape, 0, np.int32)
        for index, documents in enumerate(sequences):
            start = 0
            for segment_id, document in enumerate(documents, 1):
                end = start + len(document.tokens)
                input_ids[index, start:end] = document.tokens
                labels[index, start:end] = np.where(document.loss_mask, document.tokens, IGNORE_INDEX)
                segment_ids[index, start:end] = segment_id
                start = end
        images = [documents[0].images for documents in sequences]  # Such a document has a sequence of its own.
        return Batch(input_ids, labels, segment_ids, np.array(images, object) if any(images) else None)
