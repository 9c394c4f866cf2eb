"""Splits or truncates a source's documents into pieces that fit a sequence, and splits the held-out share off."""

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import numpy as np

from meshwright.arrays import Array
from meshwright_train.finetune.data.corpus import Corpus

#: An entry of a table of pieces: consecutive tokens of the corpus with the index `source`.
PIECE = np.dtype([("start", "<i8"), ("length", "<i4"), ("source", "<i4")])
#: Tables are worked through this many entries at a time, so that the memory does not grow with them.
WINDOW = 2**17
MAX_PLACES_SHOWN = 5
# 2**64 over the golden ratio, whose multiples lie evenly among the hashes.
_HASH_STRIDE = np.uint64(0x9E3779B97F4A7C15)


class LengthLimits(NamedTuple):
    """A splittable document is split every `seq_len` tokens, and any other is truncated at `longest`."""

    seq_len: int
    longest: int


@dataclass(frozen=True)
class Share:
    """One side of the split into training and held-out data. Its `repr` is a part of a cache key.

    Attributes:
        held_out: The fraction that is held out.
        is_held: Whether this is the held-out side.
    """

    held_out: float
    is_held: bool


@dataclass
class Tally:
    """Statistics of a source in a dataset. They are cached under these names.

    Attributes:
        name: The source's name.
        records: The examples that were read.
        documents: The pieces that the dataset has, before any are repeated.
        tokens: The tokens of those pieces.
        held_out: The pieces on the held-out side of a split.
        repeats: How many times an epoch of a mixture takes the source.
        cut: The examples that lost targets to truncation.
        cut_tokens: The tokens that those lost.
        dropped: The examples that have no target within the length limit.
        equal: The pairs that were dropped because their answers are equal, as they are or once they are truncated.
        first_cut: The places of the first few truncated examples.
        first_dropped: The places of the first few dropped examples.
        first_equal: The places of the first few pairs with equal answers.
        labels: How many of the examples that are kept have each label.
        lengths: Each length that documents had in the file, and how many had it.
    """

    name: str
    records: int = 0
    documents: int = 0
    tokens: int = 0
    held_out: int = 0
    repeats: float = 1.0
    cut: int = 0
    cut_tokens: int = 0
    dropped: int = 0
    equal: int = 0
    first_cut: list[str] = field(default_factory=list)
    first_dropped: list[str] = field(default_factory=list)
    first_equal: list[str] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    lengths: list[tuple[int, int]] = field(default_factory=list)


def write_pieces(corpus: Corpus, source: int, limits: LengthLimits, share: Share | None, file: IO[bytes]) -> Tally:
    """Write the table of a source's pieces, and return its statistics.

    Args:
        corpus: The source's tokens.
        source: Its index among the dataset's sources.
        limits: Where documents are split or truncated.
        share: The side of a split to write, or None for all pieces.
        file: Where the entries are appended.
    """
    tally = Tally(corpus.name)
    lengths = Counter[int]()
    all_hashes = (hashes for window in windows(corpus) for _, hashes in _cut_into_pieces(corpus, window, limits))
    threshold = held_out_threshold(all_hashes, share.held_out) if share else 0
    for documents in windows(corpus):
        _count_examples(corpus, documents, limits, tally)
        lengths.update(_histogram(documents["length"]))
        for pieces, hashes in _cut_into_pieces(corpus, documents, limits):
            if share is not None:
                is_held_out = hashes < threshold
                tally.held_out += int(is_held_out.sum())
                pieces = pieces[is_held_out == share.is_held]
            pieces["source"] = source
            tally.documents += len(pieces)
            tally.tokens += int(pieces["length"].sum())
            file.write(pieces.tobytes())
    tally.lengths = sorted(lengths.items())
    return tally


def example_lengths(corpus: Corpus) -> Counter[int]:
    """Count the documents of each length, among those that cannot be split.

    Args:
        corpus: A source's tokens.
    """
    lengths = Counter[int]()
    for documents in windows(corpus):
        lengths.update(_histogram(documents["length"][~documents["is_splittable"]]))
    return lengths


def _histogram(lengths: Array) -> dict[int, int]:
    values, counts = np.unique_counts(lengths)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def windows(corpus: Corpus) -> Iterator[Array]:
    """The table of documents, a window at a time. An example's documents stay together."""
    table = corpus.documents.array
    start = 0
    while start < len(table):
        last_example = table[min(start + WINDOW, len(table)) - 1]["example"]
        end = bisect.bisect_right(table, last_example, start, key=lambda document: document["example"])
        window = table[start:end].copy()
        start = end
        corpus.documents.release()
        yield window


def _has_target(documents: Array, limits: LengthLimits) -> Array:
    return documents["first_target"] < np.where(documents["is_splittable"], documents["length"], limits.longest)


def _count_examples(corpus: Corpus, documents: Array, limits: LengthLimits, tally: Tally) -> None:
    """Add a window's examples to the tally, with those that are truncated or dropped."""
    has_target = _has_target(documents, limits)
    loses_targets = ~documents["is_splittable"] & (documents["last_target"] >= limits.longest)
    # An example is represented by the index of its first document.
    _, examples = np.unique(documents["example"], return_index=True)
    is_used = np.logical_or.reduceat(has_target, examples)
    truncated = examples[is_used & np.logical_or.reduceat(loses_targets, examples)]
    dropped = examples[~is_used]
    tally.records += len(examples)
    tally.cut += len(truncated)
    tally.dropped += len(dropped)
    tally.cut_tokens += int((documents["length"] - limits.longest)[loses_targets & has_target].sum())
    for places, indices in ((tally.first_cut, truncated), (tally.first_dropped, dropped)):
        room = MAX_PLACES_SHOWN - len(places)
        places.extend(str(corpus.place(documents[index])) for index in indices[:room])


def _cut_into_pieces(corpus: Corpus, documents: Array, limits: LengthLimits) -> Iterator[tuple[Array, Array]]:
    """The pieces that have a target, and hashes that are equal for pieces that must be on one side of a split."""
    documents = documents[_has_target(documents, limits)]
    seq_len = limits.seq_len
    max_lengths = np.where(documents["is_splittable"], seq_len, limits.longest)
    piece_counts = np.where(documents["is_splittable"], -(-documents["length"] // seq_len), 1)
    piece_ends = piece_counts.cumsum()
    piece_starts = piece_ends - piece_counts
    is_running_text = corpus.is_running_text(documents)
    for start in range(0, int(piece_counts.sum()), WINDOW):
        numbers = np.arange(start, min(start + WINDOW, piece_ends[-1]))
        # For each piece: the index of its document, its number among that one's pieces, and its offset in tokens.
        owners = np.searchsorted(piece_ends, numbers, "right")
        positions = numbers - piece_starts[owners]
        offsets = positions * seq_len
        pieces = np.zeros(len(numbers), PIECE)
        pieces["start"] = documents["start"][owners] + offsets
        pieces["length"] = np.minimum(max_lengths[owners], documents["length"][owners] - offsets)
        # The pieces of running text may fall on both sides, and so each has a hash of its own.
        hashes = documents["hash"][owners] + (positions * is_running_text[owners]).astype(np.uint64) * _HASH_STRIDE
        has_target = pieces["length"] > np.maximum(1, documents["first_target"][owners] - offsets)
        yield pieces[has_target], hashes[has_target]


def held_out_threshold(all_hashes: Iterable[Array], fraction: float) -> int:
    """The hashes below it are held out. They are uniform, so only a small source needs its own counted."""
    distinct = np.zeros(0, np.uint64)
    for hashes in all_hashes:
        distinct = np.union1d(distinct, hashes)
        if len(distinct) > WINDOW:
            return int(fraction * 2**64)
    if not len(distinct):
        return 0
    # Each side gets at least one, if there are two.
    held_out_count = min(max(1, round(fraction * len(distinct))), len(distinct) - 1)
    return int(distinct[held_out_count])
