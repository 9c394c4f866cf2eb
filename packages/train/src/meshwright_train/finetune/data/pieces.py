"""Cuts a source's documents to the length of a row, and splits the held-out share off."""

import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import numpy as np

from meshwright.arrays import Array
from meshwright_train.finetune.data.corpus import Corpus

PIECE = np.dtype([("start", "<i8"), ("length", "<i4"), ("source", "<i4")])
#: Tables are worked through this many entries at a time, so that the memory does not grow with them.
WINDOW = 2**17
_PLACES = 5
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Lengths(NamedTuple):
    """Text is split at `seq_len` tokens, and an example is cut at `longest`."""

    seq_len: int
    longest: int


@dataclass(frozen=True)
class Share:
    """One side of a split."""

    held_out: float
    is_held: bool


@dataclass
class Tally:
    """What became of a source. `documents` and `tokens` are those that are kept, before any are repeated."""

    name: str
    records: int = 0
    documents: int = 0
    tokens: int = 0
    held_out: int = 0
    repeats: float = 1.0
    cut: int = 0
    cut_tokens: int = 0
    dropped: int = 0
    first_cut: list[str] = field(default_factory=list)
    first_dropped: list[str] = field(default_factory=list)
    #: Each length that documents had in the file, and how many had it.
    lengths: list[tuple[int, int]] = field(default_factory=list)


def write_pieces(corpus: Corpus, source: int, limits: Lengths, share: Share | None, file: IO[bytes]) -> Tally:
    tally = Tally(corpus.name)
    lengths = Counter[int]()
    threshold = _threshold(corpus, limits, share.held_out) if share else 0
    for documents in _windows(corpus):
        _count(corpus, documents, limits, tally)
        lengths.update(dict(zip(*(x.tolist() for x in np.unique_counts(documents["length"])), strict=True)))
        for pieces, keys in _pieces(corpus, documents, limits):
            if share is not None:
                tally.held_out += int((is_held := keys < threshold).sum())
                pieces = pieces[is_held == share.is_held]
            pieces["source"] = source
            tally.documents, tally.tokens = tally.documents + len(pieces), tally.tokens + int(pieces["length"].sum())
            file.write(pieces.tobytes())
    tally.lengths = sorted(lengths.items())
    return tally


def example_lengths(corpus: Corpus) -> Counter[int]:
    """How many of the documents that are never split have each length."""
    lengths = Counter[int]()
    for documents in _windows(corpus):
        found, counts = np.unique_counts(documents["length"][~documents["is_whole"]])
        lengths.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
    return lengths


def _windows(corpus: Corpus) -> Iterator[Array]:
    """A record's documents stay together."""
    table = corpus.documents.array
    start = 0
    while start < len(table):
        last = table[min(start + WINDOW, len(table)) - 1]["record"]
        end = bisect.bisect_right(table, last, start, key=lambda document: document["record"])
        window = table[start:end].copy()
        start = end
        corpus.documents.release()
        yield window


def _has_target(documents: Array, limits: Lengths) -> Array:
    return documents["first"] < np.where(documents["is_whole"], documents["length"], limits.longest)


def _count(corpus: Corpus, documents: Array, limits: Lengths, tally: Tally) -> None:
    heads = np.unique(documents["record"], return_index=True)[1]
    loses = ~documents["is_whole"] & (documents["last"] >= limits.longest)
    is_kept = np.logical_or.reduceat(_has_target(documents, limits), heads)
    cut = heads[is_kept & np.logical_or.reduceat(loses, heads)]
    dropped = heads[~is_kept]
    tally.records, tally.cut, tally.dropped = (
        tally.records + len(heads),
        tally.cut + len(cut),
        tally.dropped + len(dropped),
    )
    tally.cut_tokens += int((documents["length"] - limits.longest)[loses & _has_target(documents, limits)].sum())
    for places, found in ((tally.first_cut, cut), (tally.first_dropped, dropped)):
        places += [str(corpus.place(documents[index])) for index in found[: _PLACES - len(places)]]


def _pieces(corpus: Corpus, documents: Array, limits: Lengths) -> Iterator[tuple[Array, Array]]:
    """Those that have a target, and keys that are equal for pieces that must be on one side of a split."""
    documents = documents[_has_target(documents, limits)]
    seq_len = limits.seq_len
    most = np.where(documents["is_whole"], seq_len, limits.longest)
    counts = np.where(documents["is_whole"], -(-documents["length"] // seq_len), 1)
    ends = counts.cumsum()
    is_loose = corpus.has_no_rows(documents)
    for start in range(0, int(counts.sum()), WINDOW):
        numbers = np.arange(start, min(start + WINDOW, ends[-1]))
        owners = np.searchsorted(ends, numbers, "right")
        within = numbers - (ends - counts)[owners]
        pieces = np.zeros(len(numbers), PIECE)
        pieces["start"] = documents["start"][owners] + within * seq_len
        pieces["length"] = np.minimum(most[owners], documents["length"][owners] - within * seq_len)
        keys = documents["key"][owners] + (within * is_loose[owners]).astype(np.uint64) * _GOLDEN
        keeps = pieces["length"] > np.maximum(1, documents["first"][owners] - within * seq_len)
        yield pieces[keeps], keys[keeps]


def _threshold(corpus: Corpus, limits: Lengths, share: float) -> int:
    """The keys below it are held out. They are evenly spread, so only a small source needs its own counted."""
    keys = np.zeros(0, np.uint64)
    for documents in _windows(corpus):
        for _, more in _pieces(corpus, documents, limits):
            if len(keys := np.union1d(keys, more)) > WINDOW:
                return int(share * 2**64)
    return int(keys[min(max(1, round(share * len(keys))), len(keys) - 1)]) if len(keys) else 0
