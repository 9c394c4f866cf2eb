"""Data mixtures: orders the pieces of several sources so that each has its weight's share of the tokens."""

from collections.abc import Iterator, Sequence

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_train.finetune.data import pieces
from meshwright_train.finetune.data.cache import MappedArray
from meshwright_train.finetune.data.pieces import Tally

_MAX_REPEATS = 1000


def set_repeats(tallies: Sequence[Tally], weights: Sequence[float]) -> None:
    """Set how often an epoch repeats each source. It is just long enough to have every document of every source.

    Args:
        tallies: The sources' statistics, whose `repeats` are set.
        weights: Their relative shares of the tokens.
    """
    tokens_per_weight = max(tally.tokens / weight for tally, weight in zip(tallies, weights, strict=True))
    for tally, weight in zip(tallies, weights, strict=True):
        tally.repeats = max(1.0, tokens_per_weight * weight / tally.tokens)
        if tally.repeats > _MAX_REPEATS:
            raise UsageError(
                f"With these weights an epoch would repeat {tally.name} {tally.repeats:,.0f} times, and the most is "
                f"{_MAX_REPEATS:,}. Lower its weight, or give less of the largest source."
            )


def concatenate(table: MappedArray) -> Iterator[Array]:
    """Give the pieces in their stored order, a window at a time.

    Args:
        table: Each source's pieces in turn.
    """
    for start in range(0, len(table.array), pieces.WINDOW):
        yield table.array[start : start + pieces.WINDOW].copy()
        table.release()


def interleave(table: MappedArray, tallies: Sequence[Tally]) -> Iterator[Array]:
    """Interleave the pieces, a window at a time. Every stretch of the result has the sources in their proportions.

    Args:
        table: Each source's pieces in turn.
        tallies: How many pieces each source has, and how often it repeats.
    """
    draw_counts = [round(tally.documents * tally.repeats) for tally in tallies]
    window_count = -(-sum(draw_counts) // pieces.WINDOW)
    source_starts = np.cumsum([0, *(tally.documents for tally in tallies)])
    for window in range(window_count):
        indices = []
        epoch_fractions = []
        for tally, draw_count, source_start in zip(tallies, draw_counts, source_starts, strict=False):
            draws = np.arange(draw_count * window // window_count, draw_count * (window + 1) // window_count)
            indices.append(source_start + _drawn_pieces(draws, draw_count, tally.documents))
            epoch_fractions.append((draws + 0.5) / draw_count)
        order = np.argsort(np.concatenate(epoch_fractions), kind="stable")
        yield table.array[np.concatenate(indices)[order]]
        table.release()


def _drawn_pieces(draws: Array, draw_count: int, piece_count: int) -> Array:
    """The piece that each draw takes. The draws go round the source, and a last partial round takes even strides."""
    position_in_round = draws % piece_count
    partial_round = draw_count % piece_count
    is_in_full_round = draws < draw_count - partial_round
    return np.where(is_in_full_round, position_in_round, position_in_round * piece_count // max(1, partial_round))
