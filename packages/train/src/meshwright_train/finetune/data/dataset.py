"""The rows of one or more sources, laid out once and kept on disk."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.runtime.seeds import generator
from meshwright_train.finetune.data import cache, mixing
from meshwright_train.finetune.data.corpus import Corpus
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.data.packing import group
from meshwright_train.finetune.data.pieces import PIECE, Lengths, Share, Tally, write_pieces
from meshwright_train.finetune.data.rows import Rows

_READS_BETWEEN_RELEASES = 64
_SECONDS_BETWEEN_KEEPS = 3600
_TOKENS_AT_ONCE = 2**15


@dataclass(frozen=True)
class Layout:
    """All that decides the rows, but for the tokens."""

    seq_len: int
    pad_id: int = 0
    pack: bool = True
    shuffle_seed: int | None = None
    weights: tuple[float, ...] | None = None
    share: Share | None = None
    #: Up to this length, an example that is longer than a row has one of its own.
    longest: int | None = None


class Dataset:
    """`digest` changes if any token, label or boundary does. `tokens` and `targets` are those of an epoch."""

    def __init__(self, corpora: Sequence[Corpus], layout: Layout) -> None:
        self.corpora = corpora
        self._layout = layout
        folder, about = cache.entry(([(each.folder.name, each.content) for each in corpora], layout), self._make)
        self.rows = self._open(folder)
        self.tallies = [Tally(**each) for each in about["tallies"]]
        self.digest, self.tokens, self.targets = (about[key] for key in ("digest", "tokens", "targets"))

    @property
    def limit(self) -> str:
        """The key that cuts an example, with its value."""
        layout = self._layout
        if layout.longest in (None, layout.seq_len):
            return f"data.seq_len = {layout.seq_len}"
        return f"data.longest = {layout.longest}"

    def _open(self, folder: Path) -> Rows:
        layout = self._layout
        return Rows(
            _StoredRows(self.corpora, folder), layout.seq_len, layout.pad_id, layout.shuffle_seed, layout.longest
        )

    def _make(self, folder: Path) -> dict[str, Any]:
        layout = self._layout
        unordered = folder / "unordered"
        limits = Lengths(layout.seq_len, layout.longest or layout.seq_len)
        with unordered.open("wb") as file:
            tallies = [write_pieces(x, i, limits, layout.share, file) for i, x in enumerate(self.corpora)]
        self._check(tallies)
        if layout.weights is not None:
            mixing.set_repeats(tallies, layout.weights)
        self._pack(cache.Mapped(unordered, PIECE), tallies, folder)
        unordered.unlink()
        digest = hashlib.sha256()
        tokens = 0
        targets = 0
        for batch in self._open(folder).epoch(0, max(1, _TOKENS_AT_ONCE // layout.seq_len)):
            digest.update(np.stack(list(vars(batch).values()), axis=1).astype("<i4", copy=False).data)
            tokens = tokens + batch.token_count
            targets = targets + batch.target_count
        return {
            "tallies": list(map(asdict, tallies)),
            "digest": digest.hexdigest(),
            "tokens": tokens,
            "targets": targets,
        }

    def _check(self, tallies: list[Tally]) -> None:
        if empty := next((tally for tally in tallies if tally.dropped == tally.records), None):
            raise UsageError(
                f"No row of {empty.name} has anything to train within {self.limit}. "
                "Raise that, and check that the rows have completions or assistant turns."
            )
        if self._layout.share and not any(tally.held_out for tally in tallies):
            raise UsageError("data.held_out needs at least two different rows to split. Remove it, or add data.")

    def _pack(self, stored: cache.Mapped, tallies: list[Tally], folder: Path) -> None:
        layout = self._layout
        count = 0
        order = None if layout.shuffle_seed is None else generator(layout.shuffle_seed, "packing")
        with (folder / "pieces").open("wb") as pieces, (folder / "bounds").open("wb") as bounds:
            bounds.write(np.zeros(1, "<i8").data)
            for window in mixing.interleaved(stored, tallies) if layout.weights else mixing.one_after_another(stored):
                rows = group(window["length"].tolist(), layout.seq_len, order, pack=layout.pack)
                pieces.write(window[[index for row in rows for index in row]].tobytes())
                bounds.write(np.cumsum([count, *map(len, rows)], dtype="<i8")[1:].data)
                count += len(window)


class _StoredRows(Sequence[list[Document]]):
    def __init__(self, corpora: Sequence[Corpus], folder: Path) -> None:
        self._corpora = corpora
        self._folder = folder
        self._reads = 0
        self._kept = time.monotonic()
        self._pieces = cache.Mapped(folder / "pieces", PIECE)
        self._bounds = cache.Mapped(folder / "bounds", "<i8")

    def __len__(self) -> int:
        return len(self._bounds.array) - 1

    def __getitem__(self, index: Any) -> Any:
        pieces = self._pieces.array[self._bounds.array[index] : self._bounds.array[index + 1]].tolist()
        documents = [self._corpora[source].piece(start, length) for start, length, source in pieces]
        self._reads += len(pieces)
        if self._reads >= _READS_BETWEEN_RELEASES:
            self._release()
        return documents

    def _release(self) -> None:
        self._reads = 0
        for mapped in (self._pieces, self._bounds, *(corpus.tokens for corpus in self._corpora)):
            mapped.release()
        if time.monotonic() - self._kept > _SECONDS_BETWEEN_KEEPS:
            self._kept = time.monotonic()
            for folder in (self._folder, *(corpus.folder for corpus in self._corpora)):
                cache.keep(folder)
