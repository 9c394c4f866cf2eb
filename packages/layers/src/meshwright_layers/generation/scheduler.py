"""Continuous batching: which sequence has which row and pages of the KV cache, and which tokens each step takes.

Prefill and decoding are one thing here. Each sequence has *pending* tokens, which the model has not seen: the rest of
its prompt, or the last token that was sampled. A step gives some rows up to so many of them, in the shape that does the
most for its cost. It is plain NumPy, and the same in every process.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshwright.arrays import Array
from meshwright_layers.generation.pages import SPARE_PAGE, PageAllocator

# A prompt waits for another's prefill only if that saves it so many tokens.
_WORTH_WAITING = 8
# What a row's logits cost, in tokens.
_HEAD_COST = 0.25


@dataclass(frozen=True)
class CacheLayout:
    """The size of a sampler's KV cache.

    Attributes:
        rows: How many sequences it holds at a time.
        capacity: The most tokens of one, with its answer.
        page_count: The pages of the pool. None if each row has slots of its own.
        page_size: The slots of a page.
        shares_prefixes: Whether a sequence may begin with another's pages.
    """

    rows: int
    capacity: int
    page_count: int | None = None
    page_size: int = 1
    shares_prefixes: bool = False

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


@dataclass(frozen=True)
class Shapes:
    """The shapes that a step may have, as rows and tokens in each.

    Attributes:
        decode_rows: The row counts for one token each, in ascending order. The last is the cache's.
        token_budget: The most tokens in a step of prefill.
        step_cost: What a step costs whatever its size, in tokens: reading the weights, and launching kernels.
        prefill: The shapes for prefill, if each must be compiled. None allows any.
        longest_prompt: With `prefill`, no prompt is longer.
        whole_prompts: Whether a prompt must be fed at once, and alone.
        admitted_together: Prompts wait until so many rows are free, and then share their steps of prefill.
    """

    decode_rows: tuple[int, ...]
    token_budget: int
    step_cost: int
    prefill: tuple[tuple[int, int], ...] | None = None
    longest_prompt: int | None = None
    whole_prompts: bool = False
    admitted_together: int = 1


class Step(NamedTuple):
    """One call of the model.

    Attributes:
        rows: The cache's rows that it has, in ascending order.
        input_ids: Their new tokens, padded on the right.
        counts: How many of those are real. A row with none only fills up the shape.
        lengths: How many tokens each has in the cache before.
        pages: Their page table. None without a pool.
        copies: The pages to copy first, as pairs of a source and a destination.
    """

    rows: Array
    input_ids: Array
    counts: Array
    lengths: Array
    pages: Array | None = None
    copies: Sequence[tuple[int, int]] = ()


class Scheduler:
    """The sequences of one KV cache. One that has ended keeps its pages until they are needed, for others to share."""

    def __init__(self, layout: CacheLayout, shapes: Shapes) -> None:
        self._layout = layout
        self._shapes = shapes
        self._tokens = np.zeros((layout.rows, layout.capacity), np.int32)
        # For each row: how many tokens it has, and how many of them are in the cache.
        self._known = np.zeros(layout.rows, np.int32)
        self._cached = np.zeros(layout.rows, np.int32)
        self._free_rows = list(range(layout.rows))
        self._pages: list[list[int]] = [[] for _ in range(layout.rows)]
        self._allocator = None if layout.page_count is None else PageAllocator(layout.page_count)
        table_width = 0 if layout.page_count is None else layout.pages_for(layout.capacity)
        self._table = np.full((layout.rows, table_width), SPARE_PAGE, np.int32)
        # By its destination, the source of each copy that the next step must make.
        self._copies: dict[int, int] = {}

    @property
    def free_row_count(self) -> int:
        return len(self._free_rows)

    def has(self, prompt: Array) -> bool:
        """Whether one of its sequences begins with all of this prompt."""
        return bool(self._common_prefixes(prompt).max() == len(prompt))

    def admit(self, prompt: Array, max_new_tokens: int) -> int | None:
        """Give a prompt a row, with room for its whole answer. None if it must wait, for room or for its prefix."""
        if not self._free_rows:
            return None
        donor = 0
        shared = 0
        if self._layout.shares_prefixes:
            common = self._common_prefixes(prompt[:-1])  # The last token's logits are needed.
            ready = np.minimum(common, self._cached)
            donor = int(ready.argmax())
            shared = int(ready[donor])
            if common.max() - shared >= _WORTH_WAITING:
                return None
        row = self._free_rows[0]
        if self._allocator is not None and not self._give_pages(row, len(prompt) + max_new_tokens, donor, shared):
            return None
        self._free_rows.remove(row)
        self._tokens[row, : len(prompt)] = prompt
        self._known[row] = len(prompt)
        self._cached[row] = shared
        return row

    def next_step(self) -> Step:
        """The step to take now, whose tokens count as cached from here on. With no sequence, it is all padding."""
        pending = self._known - self._cached
        by_pending = np.argsort(-pending, kind="stable")
        height, width, taken = self._best_shape(pending[by_pending])
        rows = np.sort(by_pending[:height])
        is_taken = np.isin(rows, by_pending[:taken])
        counts = np.where(is_taken, np.minimum(pending[rows], width), 0).astype(np.int32)
        cached = self._cached[rows]
        last = np.maximum(cached + counts - 1, 0)
        input_ids = self._tokens[rows[:, None], np.minimum(cached[:, None] + np.arange(width), last[:, None])]
        self._cached[rows] += counts

        # A length of 0 starts a row anew, which padding must not.
        if self._allocator is None:
            return Step(rows, input_ids, counts, np.where(counts > 0, cached, np.maximum(cached, 1)))
        lengths = np.where(counts > 0, cached, 1).astype(np.int32)
        pages = np.where(counts[:, None] > 0, self._table[rows], SPARE_PAGE).astype(np.int32)
        if width > 1:  # Prefill reads all the pages of its table.
            pages = pages[:, : self._layout.pages_for(self._shapes.longest_prompt or int((lengths + counts).max()))]
        copies = [(source, destination) for destination, source in self._copies.items()]
        self._copies = {}
        return Step(rows, input_ids, counts, lengths, pages, copies)

    def awaiting_tokens(self, step: Step) -> list[int]:
        """The places in the last step of the rows whose logits give their next token."""
        has_caught_up = self._cached[step.rows] == self._known[step.rows]
        return list(np.flatnonzero(has_caught_up & (step.counts > 0)).tolist())

    def tokens(self, row: int) -> Array:
        """A row's prompt, and its answer so far."""
        return self._tokens[row, : self._known[row]]

    def append(self, row: int, token: int) -> None:
        self._tokens[row, self._known[row]] = token
        self._known[row] += 1

    def finish(self, row: int) -> None:
        self._free_rows.append(row)

    def _common_prefixes(self, tokens: Array) -> Array:
        """How many of these tokens each row begins with."""
        agrees = self._tokens[:, : len(tokens)] == tokens
        return np.minimum(np.logical_and.accumulate(agrees, axis=1).sum(axis=1), self._known)

    def _give_pages(self, row: int, tokens: int, donor: int, shared: int) -> bool:
        """It shares the donor's full pages, and gets a copy of the one that both will write to."""
        assert self._allocator is not None
        full_count, rest = divmod(shared, self._layout.page_size)
        inherited = self._pages[donor][:full_count]
        partial = self._pages[donor][full_count] if rest else None
        needed = self._layout.pages_for(tokens) - full_count
        self._allocator.share(inherited)
        for free_row in self._free_rows:
            if free_row == row or self._allocator.free_count < needed:
                self._forget(free_row)
        if self._allocator.free_count < needed:
            self._allocator.release(inherited)
            return False
        own = self._allocator.allocate(needed)
        if partial is not None:  # The donor's page may be a copy that is still to be made.
            self._copies[own[0]] = self._copies.get(partial, partial)
        self._pages[row] = inherited + own
        self._table[row] = SPARE_PAGE
        self._table[row, : full_count + needed] = self._pages[row]
        return True

    def _forget(self, row: int) -> None:
        assert self._allocator is not None
        self._allocator.release(self._pages[row])
        self._pages[row] = []
        self._known[row] = 0
        self._cached[row] = 0

    def _best_shape(self, pending: Array) -> tuple[int, int, int]:
        """A step's rows and width, and how many rows get tokens, for these counts of pending tokens, largest first."""
        shapes = self._shapes
        prompt_count = int((pending > 1).sum())
        if shapes.whole_prompts and prompt_count:
            height, width = shapes.prefill[-1] if shapes.prefill else (shapes.decode_rows[0], int(pending[0]))
            return height, width, 1

        def efficiency(shape: tuple[int, int, int]) -> float:
            height, width, taken = shape
            return float(np.minimum(pending[:taken], width).sum() / (height * (width + _HEAD_COST) + shapes.step_cost))

        candidates = [(height, 1, height) for height in shapes.decode_rows]
        for height, width in self._prefill_shapes(pending[:prompt_count]):
            candidates.append((height, width, min(height, prompt_count)))
        return max(candidates, key=efficiency)

    def _prefill_shapes(self, pending: Array) -> Iterator[tuple[int, int]]:
        """Where any shape will do: for each count of rows, the one with no padding and the one with no remainder."""
        shapes = self._shapes
        if shapes.prefill is not None:
            yield from shapes.prefill if len(pending) else ()
            return
        for count, shortest in enumerate(pending.tolist(), 1):
            height = max(count, shapes.decode_rows[0])
            for width in {shortest, int(pending[0])}:
                yield height, max(1, min(width, shapes.token_budget // height))
