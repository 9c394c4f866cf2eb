"""Puts the pieces of several sources in one order, in which each has its weight's share of the tokens."""

from collections.abc import Iterator, Sequence

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_train.finetune.data import pieces
from meshwright_train.finetune.data.cache import Mapped
from meshwright_train.finetune.data.pieces import Tally

_MOST_REPEATS = 1000


def set_repeats(tallies: Sequence[Tally], weights: Sequence[float]) -> None:
    """An epoch is just long enough to have every document, so nothing is left out, and the other sources repeat."""
    length = max(tally.tokens / weight for tally, weight in zip(tallies, weights, strict=True))
    for tally, weight in zip(tallies, weights, strict=True):
        tally.repeats = max(1.0, length * weight / tally.tokens)
        if tally.repeats > _MOST_REPEATS:
            raise UsageError(
                f"With these weights an epoch would repeat {tally.name} {tally.repeats:,.0f} times, and the most is "
                f"{_MOST_REPEATS:,}. Lower its weight, or give less of the largest source."
            )


def one_after_another(stored: Mapped) -> Iterator[Array]:
    for start in range(0, len(stored.array), pieces.WINDOW):
        yield stored.array[start : start + pieces.WINDOW].copy()
        stored.release()


def interleaved(stored: Mapped, tallies: Sequence[Tally]) -> Iterator[Array]:
    """`stored` has each source's pieces in turn. Every stretch of the result has the sources in their proportions."""
    counts = [round(tally.documents * tally.repeats) for tally in tallies]
    windows = -(-sum(counts) // pieces.WINDOW)
    starts = np.cumsum([0, *(tally.documents for tally in tallies)])
    for window in range(windows):
        indices = []
        times = []
        for tally, count, start in zip(tallies, counts, starts, strict=False):
            numbers = np.arange(count * window // windows, count * (window + 1) // windows)
            size = tally.documents
            # A last round that is not whole takes pieces at even distances.
            index = numbers % size
            whole = count - count % size
            indices.append(start + np.where(numbers < whole, index, index * size // max(1, count - whole)))
            times.append((numbers + 0.5) / count)
        yield stored.array[np.concatenate(indices)[np.argsort(np.concatenate(times), kind="stable")]]
        stored.release()
