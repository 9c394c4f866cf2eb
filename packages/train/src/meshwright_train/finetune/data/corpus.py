"""A source's tokens on disk. They do not depend on the length of a row, the seed or the mixture."""

import hashlib
import json
import logging
import time
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_train.finetune.data import cache, parallel
from meshwright_train.finetune.data.documents import Document, Encoded, Encoder
from meshwright_train.finetune.data.prompting import Prompting
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.data.records import Chat, Notes, Place, Record, Text, inert

# A token's top bit says whether it is trained.
_TOKEN = np.dtype("<u4")
_TRAINED = 2**31
#: `first` and `last` are its first and last target. `record` numbers the rows of the files, one of which may give
#: several documents. `key` is a hash of the record's tokens, and `file` with `number` its place.
DOCUMENT = np.dtype(
    [
        *((name, "<i8") for name in ("start", "length", "first", "last", "record", "number")),
        *(("key", "<u8"), ("file", "<i4"), ("is_whole", "?"), ("is_open", "?")),
    ]
)
_NO_TARGET = 2**62
_PLACES = 5
_WHY_IDLE = "a reply that is missing, empty or marked as not trained"
_CHARACTERS_AT_ONCE = 2**18
_RECORDS_AT_ONCE = 1024
_SECONDS_BETWEEN_LINES = 10
#: The version of the rules that turn files into tokens. Raise it when the same file would give other tokens.
RULES = 2
_log = logging.getLogger("meshwright.train")


class Corpus:
    """The tokens of one source, which are made on first use.

    Args:
        reader: Gives the source's records.
        encoder: Gives their tokens.
        processes: How many processes tokenize a large source.

    Attributes:
        prompting: How to prompt a model that is trained on it, and where that should stop.
    """

    def __init__(self, reader: Reader, encoder: Encoder, processes: int | None = None) -> None:
        versions = [version(name) for name in ("meshwright-train", "transformers", "tokenizers")]
        inputs = RULES, versions, reader.stamp, encoder.stamp()
        self.folder, about = cache.entry(inputs, partial(tokenize, reader, encoder, processes))
        self.name = reader.name
        self.notes = Notes(about["notes"])
        self.content = about["content"]
        self.prompting = Prompting(**about["prompting"], end_tokens=frozenset(about["end_tokens"]))
        self._files = [Place(*each) for each in about["files"]]
        self.tokens = cache.Mapped(self.folder / "tokens", _TOKEN)
        self.documents = cache.Mapped(self.folder / "documents", DOCUMENT)

    def place(self, document: Any) -> Place:
        return self._files[int(document["file"])]._replace(number=int(document["number"]))

    def has_no_rows(self, documents: Array) -> Array:
        """Whether each is from a text file or a shard, whose lengths nobody chose."""
        return np.array([place.unit in ("", "token") for place in self._files])[documents["file"]]

    def piece(self, start: int, length: int) -> Document:
        stored = self.tokens.array[start : start + length]
        trained = stored >= _TRAINED
        trained[:1] = False
        return Document((stored & (_TRAINED - 1)).astype(np.int32), trained)


class _Part(NamedTuple):
    """A batch's documents. Their `record` is 1 where a new one begins, and their `file` is among `files`."""

    tokens: Array
    documents: Array
    files: list[Place]
    notes: Notes
    prompting: Prompting
    #: The rows that have nothing to train, whatever the length of a row.
    idle: list[Place]


def tokenize(reader: Reader, encoder: Encoder, processes: int | None, folder: Path) -> dict[str, Any]:
    notes = Notes()
    said = time.monotonic()
    prompting = Prompting()
    idle = 0
    first_idle: list[Place] = []
    with (folder / "tokens").open("wb") as tokens, (folder / "documents").open("wb") as documents:
        writer = _Writer(tokens, documents)
        for part in parallel.in_order(partial(_encode, encoder), _batches(reader.records(notes)), processes):
            if len(part.documents):
                writer.add(part)
            prompting |= part.prompting
            idle += len(part.idle)
            first_idle = (first_idle + part.idle)[:_PLACES]
            notes.update(part.notes)
            if time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                _log.info("Tokenizing %s: %s tokens so far", reader.source.path, f"{writer.tokens:,}")
                said = time.monotonic()
    if changed := next((file.name for file in reader.files if file.has_changed()), None):
        raise UsageError(f"{changed} changed while it was read. Wait until it is written, and try again.")
    if idle and not writer.tokens:
        raise UsageError(
            f"No row of {reader.source.path} has anything to train: each has {_WHY_IDLE}. "
            f"The first is {inert(str(first_idle[0]))}. Check that the rows have completions or assistant turns."
        )
    for where in first_idle:
        notes.add(f"Left out for {_WHY_IDLE}: {idle:,} of the rows, such as {{}}.", where)
    return {
        "files": list(writer.files),
        "notes": notes.examples,
        "content": writer.digest.hexdigest(),
        "end_tokens": sorted(prompting.end_tokens),
        "prompting": {
            "has_chats": prompting.has_chats,
            "system": prompting.system,
            "variables": json.loads(json.dumps(encoder.variables | prompting.variables, default=str)),
        },
    }


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch = list[Record]()
    size = 0
    for record in records:
        batch.append(record)
        if isinstance(record, Chat):
            size += sum(len(message["content"]) for message in record.messages)
        else:
            size += len(record.text if isinstance(record, Text) else record.ids)
        if size >= _CHARACTERS_AT_ONCE or len(batch) == _RECORDS_AT_ONCE:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _encode(encoder: Encoder, records: list[Record]) -> _Part:
    tokens = [np.zeros(0, _TOKEN)]
    table = []
    files = dict[Place, int]()
    notes = Notes()
    prompting = Prompting()
    idle = []
    for encoded in encoder.encode(records, notes):
        where, documents, is_whole, is_open, own_prompting = encoded
        if _is_idle(encoded):
            idle.append(where)
            continue
        prompting |= own_prompting
        stored = [each.tokens.astype(_TOKEN) | (each.trained * _TOKEN.type(_TRAINED)) for each in documents]
        key = int.from_bytes(hashlib.blake2b(b"".join(stored), digest_size=8).digest(), "little")
        file = files.setdefault(Place(where.file, where.unit), len(files))
        for index, document in enumerate(documents):
            targets = document.trained[1:].nonzero()[0]
            first, last = (targets[0] + 1, targets[-1] + 1) if len(targets) else (_NO_TARGET, 0)
            table.append((0, len(document.tokens), first, last, not index, where.number, key, file, is_whole, is_open))
        tokens += stored
    return _Part(np.concatenate(tokens), np.array(table, DOCUMENT), list(files), notes, prompting, idle)


def _is_idle(encoded: Encoded) -> bool:
    """A whole document may be the last part of a longer one, and so counts even with a single token."""
    first = 0 if encoded.is_whole else 1
    return not (encoded.is_open or any(document.trained[first:].any() for document in encoded.documents))


class _Writer:
    """Joins the parts of long documents, and numbers everything."""

    def __init__(self, tokens: IO[bytes], documents: IO[bytes]) -> None:
        self._tokens = tokens
        self._documents = documents
        self._open = np.zeros(0, DOCUMENT)
        self.files = dict[Place, int]()
        self.digest = hashlib.sha256()
        self.tokens = self._written = self._records = 0

    def add(self, part: _Part) -> None:
        self._tokens.write(part.tokens.data)
        self.digest.update(part.tokens.data)
        self.tokens += len(part.tokens)
        numbers = np.array([self.files.setdefault(file, len(self.files)) for file in part.files])
        part.documents["file"] = numbers[part.documents["file"]]
        table = np.concatenate([self._open, part.documents])
        heads = np.flatnonzero(np.append(True, ~table["is_open"][:-1]))
        joined = table[heads]
        joined["length"] = np.add.reduceat(table["length"], heads)
        joined["first"][joined["is_open"] & (joined["first"] == _NO_TARGET)] = 1
        joined["is_open"] = table["is_open"][np.append(heads[1:], len(table)) - 1]
        self._open = joined[joined["is_open"]]
        done = joined[~joined["is_open"]]
        if len(done):
            ends = self._written + done["length"].cumsum()
            done["record"] = self._records + done["record"].cumsum()
            done["start"], self._written, self._records = ends - done["length"], ends[-1], done["record"][-1]
            self._documents.write(done.tobytes())
            self.digest.update(done.tobytes())
