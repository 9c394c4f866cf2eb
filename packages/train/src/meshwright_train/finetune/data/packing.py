"""Decides which documents share a row. No document is split."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence

import numpy as np


def group(lengths: Sequence[int], seq_len: int, order: np.random.Generator | None, *, pack: bool) -> list[list[int]]:
    """The indices of each row's documents. Without a generator to shuffle them, they keep their order."""
    if not pack:
        return [[index] for index in range(len(lengths))]
    if order is None:
        return _in_order(lengths, seq_len)
    return _tightly(lengths, order.permutation(len(lengths)).tolist(), seq_len)


def _in_order(lengths: Sequence[int], seq_len: int) -> list[list[int]]:
    """Fill each row until the next document does not fit, which keeps the file's order."""
    rows: list[list[int]] = []
    room = 0
    for index, length in enumerate(lengths):
        if length > room:
            rows.append([])
            room = seq_len
        rows[-1].append(index)
        room -= length
    return rows


def _tightly(lengths: Sequence[int], order: Iterable[int], seq_len: int) -> list[list[int]]:
    """Best fit: put each document, taken in `order`, into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[int] = []  # Sorted, and each at most once, so the list is never longer than a row.
    with_room: dict[int, list[list[int]]] = {}
    for index in order:
        at = bisect_left(rooms, lengths[index])
        if at == len(rooms):
            rows.append([])
            row = rows[-1]
            room = seq_len
        else:
            room = rooms[at]
            row = with_room[room].pop()
            if not with_room[room]:
                del rooms[at], with_room[room]
        row.append(index)
        if (left := room - lengths[index]) not in with_room:
            insort(rooms, left)
        with_room.setdefault(left, []).append(row)
    return rows
