"""Reads the records of one source: a file, a folder, a glob, a URL or a Hub dataset."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from meshwright import UsageError
from meshwright.redaction import redacted
from meshwright_train.finetune.data import files, formats, row_formats
from meshwright_train.finetune.data.columns import Columns
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.hub import HubDataset
from meshwright_train.finetune.data.options import Source
from meshwright_train.finetune.data.parsers import records_of
from meshwright_train.finetune.data.prompt_columns import PromptColumns
from meshwright_train.finetune.data.records import Example, Notes, PromptRow, Record
from meshwright_train.finetune.data.selection import Split, split_of, without_outputs

_METADATA_FILE = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\.\w+)?|state\.json", re.IGNORECASE)
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm")
#: The warning about a folder's image files, which is withdrawn if its examples have images.
UNKNOWN_IMAGES_NOTE = "These files are images that no row names, and are not trained: {}."


class Reader:
    """Selects a source's files, and reads their records. A folder or a glob leaves out a run's or a model's files.

    Args:
        source: The source.
        excluded: Paths and globs. A folder or a glob leaves out the files that are at or under them.
        for_evaluation: Of files that are named as splits, take the held-out ones, and not those for training.
        example: The kind of example that the objective trains on, or "prompt" for rows of any kind that are to be
            answered.

    Attributes:
        name: The source's name, without credentials.
        files: The selected files.
        example: As given. It may be changed until records are read.
        has_validation: Whether files were left out for being named as a validation split.
    """

    def __init__(
        self,
        source: Source,
        excluded: Collection[Path | str] = (),
        *,
        for_evaluation: bool = False,
        example: str = "text",
    ) -> None:
        self.example = example
        self.source = source
        self.name = redacted(str(source.path))
        self.has_validation = False
        self._notes = Notes()
        self._hub = HubDataset(source) if source.hub_name else None
        self.files = self._hub.files if self._hub else files.find(source.path)
        self._is_single_file = [file.name for file in self.files] == [self.name]
        if self._hub or self._is_single_file:
            return
        root = files.root_of(source.path)
        data_files = [file for file in without_outputs(self.files, root) if self._accepts(file, excluded)]
        self.files = self._select_split(data_files, root, for_evaluation=for_evaluation)
        if not self.files:
            raise UsageError(f"{source.path} has no file to train on. {' '.join(self._notes.sentences())}")

    @property
    def stamp(self) -> tuple[object, ...]:
        """A fingerprint for the cache key, which changes whenever the records could."""
        options = self.source.model_dump(mode="json", exclude={"weight"})
        return (
            options,
            [(file.name, file.stamp) for file in self.files],
            self._notes.cases,
            self.example,
            row_formats.stamp(),
        )

    def raw_examples(self) -> Iterator[Any]:
        """The examples as the files hold them. Plain text and token ids give None."""
        for _, items in self._read_files(self._columns({}), Notes()):
            for item in items:
                yield item.value if isinstance(item, Example) else None

    def records(self, notes: Notes) -> Iterator[Record]:
        """Read the records of all the files, in order.

        Args:
            notes: Told of the files, lines and columns that are skipped.
        """
        return (record for _, record in self._parse(self._columns(self.source.columns), notes))

    def prompt_rows(self, notes: Notes) -> Iterator[PromptRow]:
        """Read the records as prompts, each with its row's columns.

        Args:
            notes: Told of the files and lines that are skipped.
        """
        columns = PromptColumns(self.source.columns, keeps_extra=True)
        for value, record in self._parse(columns, notes):
            row = value if isinstance(value, dict) else {}
            yield PromptRow(record, row, columns.had_messages)

    def _parse(self, columns: Columns, notes: Notes) -> Iterator[tuple[Any, Record]]:
        """Each record, with the example that it is from, if any."""
        notes.update(self._notes)
        is_source_empty = True
        has_examples = False
        for name, items in self._read_files(columns, notes):
            is_file_empty = True
            for item in items:
                is_file_empty = False
                if isinstance(item, Example):
                    has_examples = True
                    yield from ((item.value, record) for record in records_of(item, columns, notes))
                elif self.example == "text":
                    yield None, item
                elif self.example == "prompt":
                    raise UsageError(
                        f"{name} is plain text or token ids, and has no rows to answer. Put each prompt in a row of a "
                        "JSON Lines or CSV file, in the column prompt."
                    )
                else:
                    raise UsageError(
                        f"{name} is plain text or token ids, and this objective needs rows, each "
                        f"{row_formats.KIND_NAMES[self.example]}. It suits {row_formats.suited_objectives('text')}."
                    )
            if is_file_empty:
                notes.add("These files are empty: {}.", name)
            else:
                is_source_empty = False
        if is_source_empty:
            subject = f"The file {self.source.path}" if self._is_single_file else self.source.path
            raise UsageError(f"{subject} is empty: it has no text and no rows. Name one that holds the data.")
        if columns.mapping and not has_examples:
            raise UsageError(
                f"{self.source.path} has no columns, and some are set for it. Remove data.columns or move it into "
                "the source that it is for, or if this is a table, set data.format."
            )

    def _columns(self, mapping: Mapping[str, str]) -> Columns:
        return PromptColumns(mapping) if self.example == "prompt" else Columns(mapping, self.example)

    def _read_files(self, columns: Columns, notes: Notes) -> Iterator[tuple[str, Iterator[Example | Record]]]:
        """Each file's name and content. A Hub dataset counts as one file."""
        if self._hub:
            yield self.name, self._hub.examples()
            return
        for file in self.files:
            yield file.name, formats.read(file, self.source.format, columns, notes)

    def _select_split(self, data_files: list[DataFile], root: PurePath, *, for_evaluation: bool) -> list[DataFile]:
        splits: dict[Split, list[DataFile]] = {"train": [], "validation": [], "test": []}
        for file in data_files:
            splits[split_of(file, root)].append(file)
        if for_evaluation:
            return splits["validation"] or splits["test"] or data_files
        if not splits["train"]:  # The user has named these alone.
            return data_files
        self.has_validation = bool(splits["validation"])
        for file in splits["validation"] + splits["test"]:
            self._notes.add("These files are named as held-out data, and are not trained: {}.", file.name)
        return splits["train"]

    def _accepts(self, file: DataFile, excluded: Collection[Path | str]) -> bool:
        if any(self._is_excluded_by(file, location) for location in excluded):
            return False
        if _METADATA_FILE.fullmatch(PurePath(file.name).name):
            self._notes.add("These files describe the data, and are not trained: {}.", file.name)
            return False
        if file.suffix in _IMAGE_SUFFIXES:
            self._notes.add(UNKNOWN_IMAGES_NOTE, file.name)
            return False
        if self.source.format is None and file.suffix not in formats.BY_SUFFIX:
            self._notes.add("These files are of no known kind, and are not trained: {}.", file.name)
            return False
        return True

    def _is_excluded_by(self, file: DataFile, location: Path | str) -> bool:
        """A location that holds the whole source, as a run's folder may, excludes nothing."""
        path = _normalized(file.name)
        excluded = _normalized(location)
        is_inside = path.is_relative_to(excluded) or path.match(str(excluded))
        return is_inside and not _normalized(self.source.path).is_relative_to(excluded)


def _normalized(path: Path | str) -> PurePath:
    return PurePath(os.path.normpath(path))
