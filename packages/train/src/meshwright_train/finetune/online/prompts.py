"""A dataset of prompts. Each is tokenized as `predict` would, and keeps its row's columns for the rewards."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_layers.generation import ContextError
from meshwright_train.finetune.data import cache, pieces
from meshwright_train.finetune.data.batches import Epochs
from meshwright_train.finetune.data.corpus import Corpus, tokenize
from meshwright_train.finetune.data.dataset import StoredSequences
from meshwright_train.finetune.data.documents import Document, Encoded
from meshwright_train.finetune.data.example_dataset import ExampleDataset
from meshwright_train.finetune.data.examples import TokenizedExample
from meshwright_train.finetune.data.pieces import Tally
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.data.records import Answers, Chat, Notes, PromptRow
from meshwright_train.finetune.prediction.questions import Questioner

_OFFSET = np.dtype("<i8")


class Prompt(NamedTuple):
    """A row to sample answers for.

    Attributes:
        tokens: Its token ids.
        where: Its place in its file.
        given: Its text, or its messages if the row has those.
        columns: All the row's columns as JSON values, and any `expected` answer.
        shown: As in a `Question`.
        opened_tags: As in a `Question`.
    """

    tokens: Array
    where: str
    given: Any
    columns: dict[str, Any]
    shown: dict[str, Any]
    opened_tags: list[str]


class PromptCorpus(Corpus):
    """A source's prompts. Beside each one's document it has the rest of its `Prompt`, as JSON.

    Attributes:
        columns: The names of the columns that any row has.
    """

    def __init__(self, reader: Reader, questioner: Questioner) -> None:
        self._questioner = questioner
        metadata = self._open(reader, ("prompts", questioner.stamp()), lambda folder: self._build(reader, folder))
        self.columns: list[str] = metadata["columns"]
        self._rows = cache.MappedArray(self.folder / "rows", np.uint8)
        self._row_offsets = cache.MappedArray(self.folder / "row_offsets", _OFFSET)

    def prompt(self, index: int) -> Prompt:
        """The prompt of an entry in the table of documents."""
        entry = self.documents.array[index]
        tokens = self.read_piece(int(entry["start"]), int(entry["length"])).tokens
        start, end = self._row_offsets.array[index : index + 2]
        fields = json.loads(self._rows.array[start:end].tobytes())
        self._rows.release()
        return Prompt(tokens, str(self.place(entry)), *fields)

    def _build(self, reader: Reader, folder: Path) -> cache.Metadata:
        with (folder / "rows").open("wb") as rows, (folder / "row_offsets").open("wb") as offsets:
            encoder = _PromptEncoder(self._questioner, rows, offsets)
            metadata = tokenize(reader, encoder, 1, folder, read=reader.prompt_rows)
        return metadata | {"columns": list(encoder.columns)}


class _PromptEncoder:
    """Takes the place of an `Encoder`, in this process alone, and writes each row as it goes."""

    def __init__(self, questioner: Questioner, rows: IO[bytes], offsets: IO[bytes]) -> None:
        self._questioner = questioner
        self._rows = rows
        self._offsets = offsets
        self.variables = questioner.variables
        self.columns: dict[str, None] = {}
        self._write_offset()

    def encode(self, rows: Sequence[PromptRow], notes: Notes) -> Iterator[Encoded]:
        for row in rows:
            where = row.record.where
            chat = row.record.answers[0] if isinstance(row.record, Answers) else row.record
            if isinstance(chat, Chat) and chat.images:
                raise UsageError(f"{where}: it has an image, and rewards train on text only. Remove such rows.")
            try:
                question = self._questioner.ask(row.record)
            except ContextError:
                notes.add("These prompts fill the model's context, and are left out: {}.", where)
                continue
            given = question.shown["prompt"]
            if row.has_messages and isinstance(given, str):
                roles = {"system": question.shown.get("system"), "user": given}
                given = [{"role": role, "content": text} for role, text in roles.items() if text is not None]
            columns = {key: question.shown[key] for key in question.shown.keys() & {"expected"}} | row.columns
            self.columns |= dict.fromkeys(columns)
            self._rows.write(json.dumps([given, columns, question.shown, question.opened_tags], default=str).encode())
            self._write_offset()
            tokens = np.array(question.sequences[0], np.int32)
            document = Document(tokens, np.zeros(len(tokens), bool))
            yield Encoded(where, [document], is_splittable=False, prompting=self._questioner.prompting, is_prompt=True)
        notes.update(self._questioner.notes)

    def _write_offset(self) -> None:
        self._offsets.write(np.array(self._rows.tell(), _OFFSET).tobytes())


@dataclass(frozen=True)
class Prompts(Epochs[list[Prompt]]):
    """A dataset's prompts, each in a list of its own."""

    stored: Sequence[list[Prompt]]
    shuffle_seed: int | None

    def __len__(self) -> int:
        return len(self.stored)

    def batch(self, indices: Sequence[int] | Array) -> list[Prompt]:
        return [self.stored[index][0] for index in indices]


class PromptDataset(ExampleDataset):
    """Prompts are mixed and held out as other examples are. One that is too long is dropped, and never cut."""

    corpora: Sequence[PromptCorpus]
    sequences: Prompts  # type: ignore[assignment]

    def _open(self, folder: Path) -> Any:
        def read(corpus: Any, start: int, _: int) -> Any:
            return corpus.prompt(start)

        return Prompts(StoredSequences(self.corpora, folder, read), self._layout.shuffle_seed)

    def _check_not_empty(self, tallies: list[Tally]) -> None:
        for tally in tallies:
            if tally.dropped == tally.records:
                raise UsageError(
                    f"No prompt of {tally.name} leaves room for an answer within {self.limit}. Raise that."
                )
        super()._check_not_empty(tallies)

    def _count(self, example: TokenizedExample, corpus: Corpus, start: int, tally: Tally) -> bool:
        tally.records += 1
        if example.token_count < self._longest:
            return True
        tally.dropped += 1
        if len(tally.first_dropped) < pieces.MAX_PLACES_SHOWN:
            tally.first_dropped.append(str(corpus.place(corpus.documents.array[start])))
        return False

    def _measure_epoch(self, folder: Path) -> cache.Metadata:
        digest = hashlib.sha256()
        token_count = 0
        for (prompt,) in self._open(folder).epoch(0, 1):
            digest.update(json.dumps([prompt.tokens.tolist(), prompt.given, prompt.columns]).encode())
            token_count += len(prompt.tokens)
        return {"digest": digest.hexdigest(), "tokens": token_count, "targets": 0}
