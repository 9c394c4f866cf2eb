"""Sequence packing: decides which documents share a sequence. No document is split."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

import numpy as np


def group_documents(
    lengths: Sequence[int], seq_len: int, rng: np.random.Generator | None, *, pack: bool
) -> list[list[int]]:
    """Group documents into sequences.

    Args:
        lengths: Each document's number of tokens.
        seq_len: The sequence length. A longer document gets a sequence of its own.
        rng: Shuffles the documents for best-fit packing. Without it, they keep their order.
        pack: Whether documents may share a sequence at all.

    Returns:
        The indices of each sequence's documents.

    >>> group_documents([3, 4, 2, 6], 8, None, pack=True)
    [[0, 1], [2, 3]]
    """
    if not pack:
        return [[index] for index in range(len(lengths))]
    if rng is None:
        return _next_fit(lengths, seq_len)
    return _best_fit(lengths, rng.permutation(len(lengths)).tolist(), seq_len)


def _next_fit(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """Fill each sequence until the next document does not fit, which keeps the file's order."""
    sequences: list[list[int]] = []
    room = 0
    for index, length in enumerate(lengths):
        if length > room:
            sequences.append([])
            room = seq_len
        sequences[-1].append(index)
        room -= length
    return sequences


def _best_fit(lengths: Sequence[int], order: Iterable[int], seq_len: int) -> list[list[int]]:
    """Put each document, taken in `order`, into the fullest sequence that has room for it."""
    sequences: list[list[int]] = []
    sequences_by_room: dict[int, list[list[int]]] = {}
    rooms: list[int] = []  # The keys of that, sorted. Each is there once, so the list is never longer than a sequence.
    for index in order:
        position = bisect_left(rooms, lengths[index])
        if position == len(rooms):
            sequences.append([])
            sequence = sequences[-1]
            room = seq_len
        else:
            room = rooms[position]
            sequence = sequences_by_room[room].pop()
            if not sequences_by_room[room]:
                del rooms[position], sequences_by_room[room]
        sequence.append(index)
        room -= lengths[index]
        if room not in sequences_by_room:
            insort(rooms, room)
        sequences_by_room.setdefault(room, []).append(sequence)
    return sequences
