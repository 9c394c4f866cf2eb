"""The cached tokens of a source. They do not depend on the sequence length, the seed or the mixture."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_train.finetune.data import cache, parallel
from meshwright_train.finetune.data.document_images import DocumentImages
from meshwright_train.finetune.data.documents import Document, Encoder, EncoderRecipe
from meshwright_train.finetune.data.image_store import ImageStore, ImageWriter, files_are_unchanged
from meshwright_train.finetune.data.image_tokens import ImagesFoundError
from meshwright_train.finetune.data.prompting import Prompting
from meshwright_train.finetune.data.reading import UNKNOWN_IMAGES_NOTE, Reader
from meshwright_train.finetune.data.records import (
    Answers,
    Chat,
    LabelledText,
    Notes,
    Place,
    PromptRow,
    Record,
    Text,
    escape_controls,
)

#: The version of the rules that turn files into tokens. Raise it when the same file would give other tokens.
RULES = 2

# A stored token has its loss mask in its top bit.
_TOKEN = np.dtype("<u4")
_LOSS_MASK_BIT = 2**31
# An entry of the table of documents.
_DOCUMENT = np.dtype(
    [
        ("start", "<i8"),  # Its first token's index in the corpus.
        ("length", "<i8"),
        ("first_target", "<i8"),  # Counted from its start, as is the last.
        ("last_target", "<i8"),
        ("example", "<i8"),  # Numbers the examples, one of which may give several documents.
        ("number", "<i8"),  # Of its line, row or token in the file.
        ("hash", "<u8"),  # Of all its record's tokens and images.
        ("file", "<i4"),  # An index into the corpus's files.
        ("label", "<i4"),  # An index into the corpus's labels, or -1.
        ("answer", "i1"),  # 1 for a pair's rejected answer, and else 0.
        ("is_splittable", "?"),
        ("continues", "?"),
    ]
)
# The `first_target` of a document that has none.
_NO_TARGET = 2**62

_TOKEN_FILES = ("tokens", "documents")
_MAX_PLACES_SHOWN = 5
_MAX_LABELS = 10_000
_CHARACTERS_PER_BATCH = 2**18
_RECORDS_PER_BATCH = 1024
# An image takes about as long to process as so many characters do to tokenize.
_CHARACTERS_PER_IMAGE = 2**14
_SECONDS_BETWEEN_LOGS = 10
_log = logging.getLogger("meshwright.train")


class Corpus:
    """The tokens of one source, which are made on first use and then cached.

    Args:
        reader: Gives the source's records.
        encoder: Gives their tokens.
        processes: How many processes tokenize a large source.

    Attributes:
        folder: Its entry in the cache.
        name: The source's name, for messages.
        notes: What was skipped in the source.
        digest: A hash of the tokens, the images and the table of documents.
        prompting: How to prompt a model that is trained on it, and where that should stop.
        labels: The names of its examples' labels, each with the place of the first example that has it.
        skipped: How many examples were left out for having nothing to train.
        tokens: All documents' tokens, one document after another.
        documents: A table with an entry for each document.
        images: The documents' images. None if there are none.

    Raises:
        ImagesFoundError: The source has images, and the encoder cannot take them.
    """

    def __init__(self, reader: Reader, encoder: Encoder | EncoderRecipe, processes: int | None = None) -> None:
        self._open(reader, encoder.stamp(), partial(_build, reader, encoder, processes))

    def _open(self, reader: Reader, stamp: object, build: Callable[[Path], cache.Metadata]) -> cache.Metadata:
        versions = [version(name) for name in ("meshwright-train", "transformers", "tokenizers")]
        inputs = RULES, _DOCUMENT, versions, reader.stamp, stamp
        self.folder, metadata = cache.entry(inputs, build, files_are_unchanged)
        if "first_image" in metadata:
            raise ImagesFoundError(metadata["first_image"])
        self.name = reader.name
        self.notes = Notes(metadata["notes"])
        self.digest = metadata["content"]
        self.prompting = Prompting(**metadata["prompting"], end_tokens=frozenset(metadata["end_tokens"]))
        self.labels: dict[str, str] = metadata["labels"]
        self.skipped: int = metadata["skipped"]
        self._files = [Place(*file) for file in metadata["files"]]
        self.tokens = cache.MappedArray(self.folder / "tokens", _TOKEN)
        self.documents = cache.MappedArray(self.folder / "documents", _DOCUMENT)
        self.images = ImageStore(self.folder, metadata["images"]) if "images" in metadata else None
        return metadata

    def place(self, document: Any) -> Place:
        """The place of a document in its file.

        Args:
            document: An entry of the table.
        """
        return self._files[int(document["file"])]._replace(number=int(document["number"]))

    def is_running_text(self, documents: Array) -> Array:
        """Whether each document is from a text file or a shard, and so is no example whose length somebody chose.

        Args:
            documents: Entries of the table.
        """
        by_file = np.array([place.unit in ("", "token") for place in self._files])
        return by_file[documents["file"]]

    def read_piece(self, start: int, length: int) -> Document:
        """Read some consecutive tokens as a document, whose first token is not trained.

        Args:
            start: The index of the first, in the corpus.
            length: How many there are. The document ends sooner if a prompt with images would be cut.
        """
        images = None if self.images is None else self.images.find(start)
        if images is not None:
            images, length = images.truncated(length)
        stored = self.tokens.array[start : start + length]
        loss_mask = stored >= _LOSS_MASK_BIT
        loss_mask[:1] = False
        return Document((stored & (_LOSS_MASK_BIT - 1)).astype(np.int32), loss_mask, images)


class _EncodedBatch(NamedTuple):
    """A batch of records, as it is stored."""

    tokens: Array
    #: In this table `start` is not set, `example` is 1 where a new one begins, and `file` is an index into `files`.
    #: Likewise, `label` is one into `labels`.
    documents: Array
    files: list[Place]
    labels: dict[str, str]
    notes: Notes
    prompting: Prompting
    #: The examples that have nothing to train, whatever the sequence length.
    skipped: list[Place]
    #: By a document's first token in this batch, its images.
    images: dict[int, DocumentImages]


def _build(reader: Reader, encoder: Encoder | EncoderRecipe, processes: int | None, folder: Path) -> cache.Metadata:
    """That a source has images is cached too, since the first may come after much text."""
    if isinstance(encoder, EncoderRecipe):
        encoder = encoder.encoder
    try:
        return tokenize(reader, encoder, processes, folder)
    except ImagesFoundError as error:
        for name in _TOKEN_FILES:
            (folder / name).unlink()
        return {"first_image": error.args[0]}


def tokenize(
    reader: Reader,
    encoder: Any,
    processes: int | None,
    folder: Path,
    read: Callable[[Notes], Iterable[Any]] | None = None,
) -> cache.Metadata:
    """Tokenize a source into a cache entry.

    Args:
        reader: Gives the source's records.
        encoder: Gives their tokens, as an `Encoder` does.
        processes: How many processes tokenize a large source.
        folder: Where the files "tokens" and "documents" are written.
        read: Gives what the encoder takes, if that is not the reader's `records`.
    """
    notes = Notes()
    prompting = Prompting()
    skipped_count = 0
    first_skipped: list[Place] = []
    logged_at = time.monotonic()
    image_writer = None
    with ExitStack() as stack:
        tokens_file, documents_file = (stack.enter_context((folder / name).open("wb")) for name in _TOKEN_FILES)
        writer = _Writer(tokens_file, documents_file)
        record_batches = _batch_records((read or reader.records)(notes))
        needs_torch = getattr(encoder, "images", None) is not None
        encode = partial(_encode_batch, encoder)
        for batch in parallel.ordered_map(encode, record_batches, processes, needs_torch=needs_torch):
            for start, images in batch.images.items():
                image_writer = image_writer or stack.enter_context(ImageWriter(folder))
                image_writer.add(writer.token_count + start, images)
                writer.digest.update(images.digest)
            if len(batch.documents):
                writer.add(batch)
            prompting |= batch.prompting
            skipped_count += len(batch.skipped)
            first_skipped = (first_skipped + batch.skipped)[:_MAX_PLACES_SHOWN]
            notes.update(batch.notes)
            if time.monotonic() - logged_at > _SECONDS_BETWEEN_LOGS:
                _log.info("Tokenizing %s: %s tokens so far", reader.source.path, f"{writer.token_count:,}")
                logged_at = time.monotonic()

    for file in reader.files:
        if file.has_changed():
            raise UsageError(f"{file.name} changed while it was read. Wait until it is written, and try again.")
    skip_reason = "a reply that is missing, empty or marked as not trained"
    if reader.example == "labelled_text":
        skip_reason = "a text that is empty or marked as not trained"
    if skipped_count and not writer.token_count:
        first_place = escape_controls(str(first_skipped[0]))
        raise UsageError(
            f"No row of {reader.source.path} has anything to train: each has {skip_reason}. "
            f"The first is {first_place}. Check that the rows have completions or assistant turns."
        )
    for where in first_skipped:
        notes.add(f"Left out for {skip_reason}: {skipped_count:,} of the rows, such as {{}}.", where)
    variables = json.loads(json.dumps(encoder.variables | prompting.variables, default=str))
    metadata = {
        "files": list(writer.file_indices),
        "labels": writer.labels,
        "skipped": skipped_count,
        "notes": notes.cases,
        "content": writer.digest.hexdigest(),
        "end_tokens": sorted(prompting.end_tokens),
        "prompting": {"has_chats": prompting.has_chats, "system": prompting.system, "variables": variables},
    }
    if image_writer is None:
        return metadata
    notes.cases.pop(UNKNOWN_IMAGES_NOTE, None)
    return metadata | {"images": image_writer.metadata()}


def _batch_records(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += _size_of(record)
        if size >= _CHARACTERS_PER_BATCH or len(batch) == _RECORDS_PER_BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _size_of(record: Record | PromptRow) -> int:
    """In characters or tokens."""
    if isinstance(record, PromptRow):
        return _size_of(record.record)
    if isinstance(record, Answers):
        return sum(map(_size_of, record.answers))
    if isinstance(record, Chat):
        return sum(len(message["content"]) for message in record.messages) + _CHARACTERS_PER_IMAGE * len(record.images)
    return len(record.text if isinstance(record, Text | LabelledText) else record.ids)


def _encode_batch(encoder: Encoder, records: list[Record]) -> _EncodedBatch:
    tokens = [np.zeros(0, _TOKEN)]
    table = []
    file_indices: dict[Place, int] = {}
    labels: dict[str, str] = {}
    notes = Notes()
    prompting = Prompting()
    skipped = []
    images = {}
    token_count = 0
    for encoded in encoder.encode(records, notes):
        if not encoded.has_target:
            skipped.append(encoded.where)
            continue
        prompting |= encoded.prompting
        stored = list(map(_stored_tokens, encoded.documents))
        tokens += stored
        image_digests = [document.images.digest for document in encoded.documents if document.images is not None]
        token_hash = int.from_bytes(hashlib.blake2b(b"".join(stored + image_digests), digest_size=8).digest(), "little")
        file_index = file_indices.setdefault(Place(encoded.where.file, encoded.where.unit), len(file_indices))
        label_index = -1
        if encoded.label is not None:
            labels.setdefault(encoded.label, str(encoded.where))
            label_index = list(labels).index(encoded.label)
        record_fields = encoded.where.number, token_hash, file_index, label_index
        for index, document in enumerate(encoded.documents):
            if document.images is not None:
                images[token_count] = document.images
            token_count += len(document.tokens)
            first_target, last_target = _target_range(document)
            begins_example = index == 0
            answer = encoded.answers[index] if encoded.answers else 0
            document_fields = 0, len(document.tokens), first_target, last_target, begins_example
            table.append((*document_fields, *record_fields, answer, encoded.is_splittable, encoded.continues))
    documents = np.array(table, _DOCUMENT)
    return _EncodedBatch(
        np.concatenate(tokens), documents, list(file_indices), labels, notes, prompting, skipped, images
    )


def _stored_tokens(document: Document) -> Array:
    return document.tokens.astype(_TOKEN) | (document.loss_mask * _TOKEN.type(_LOSS_MASK_BIT))


def _target_range(document: Document) -> tuple[int, int]:
    targets = document.loss_mask[1:].nonzero()[0]
    return (targets[0] + 1, targets[-1] + 1) if len(targets) else (_NO_TARGET, 0)


class _Writer:
    """Appends batches to a corpus's files. It merges the chunks of long documents, and numbers everything."""

    def __init__(self, tokens_file: IO[bytes], documents_file: IO[bytes]) -> None:
        self._tokens_file = tokens_file
        self._documents_file = documents_file
        self.file_indices: dict[Place, int] = {}
        self.labels: dict[str, str] = {}
        self.digest = hashlib.sha256()
        self.token_count = 0
        # The entry of a document that continues in the next batch, if there is one.
        self._unfinished = np.zeros(0, _DOCUMENT)
        self._next_start = 0
        self._example_count = 0

    def add(self, batch: _EncodedBatch) -> None:
        self._tokens_file.write(batch.tokens.data)
        self.digest.update(batch.tokens.data)
        self.token_count += len(batch.tokens)
        file_indices = np.array([self.file_indices.setdefault(file, len(self.file_indices)) for file in batch.files])
        batch.documents["file"] = file_indices[batch.documents["file"]]
        if batch.labels:
            self._number_labels(batch)
        documents = _merge_chunks(np.concatenate([self._unfinished, batch.documents]))
        self._unfinished = documents[documents["continues"]]
        finished = documents[~documents["continues"]]
        if len(finished):
            self._write_documents(finished)

    def _number_labels(self, batch: _EncodedBatch) -> None:
        for label, place in batch.labels.items():
            self.labels.setdefault(label, place)
            if len(self.labels) > _MAX_LABELS:
                raise UsageError(
                    f"{escape_controls(place)}: by this row there are more than {_MAX_LABELS:,} different labels. "
                    "Name the column that holds the classes in data.columns."
                )
        numbers = {label: number for number, label in enumerate(self.labels)}
        batch.documents["label"] = np.array([numbers[label] for label in batch.labels])[batch.documents["label"]]
        self.digest.update(json.dumps(list(batch.labels)).encode())

    def _write_documents(self, documents: Array) -> None:
        ends = self._next_start + documents["length"].cumsum()
        documents["start"] = ends - documents["length"]
        documents["example"] = self._example_count + documents["example"].cumsum()
        self._next_start = ends[-1]
        self._example_count = documents["example"][-1]
        self._documents_file.write(documents.tobytes())
        self.digest.update(documents.tobytes())


def _merge_chunks(table: Array) -> Array:
    """Merge each entry that `continues` with the next. A document keeps its first chunk's entry, at full length."""
    first_chunks = np.flatnonzero(np.append(True, ~table["continues"][:-1]))
    last_chunks = np.append(first_chunks[1:], len(table)) - 1
    merged = table[first_chunks]
    merged["length"] = np.add.reduceat(table["length"], first_chunks)
    merged["first_target"][merged["continues"] & (merged["first_target"] == _NO_TARGET)] = 1
    merged["continues"] = table["continues"][last_chunks]
    return merged
