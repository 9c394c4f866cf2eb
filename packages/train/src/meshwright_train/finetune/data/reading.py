"""Reads the records of one source: a file, a folder, a glob, a URL or a Hub data set."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePath

from meshwright import UsageError
from meshwright.redaction import redacted
from meshwright_train.finetune.data import files, formats
from meshwright_train.finetune.data.columns import Columns
from meshwright_train.finetune.data.forms import records_of
from meshwright_train.finetune.data.hub import HubData
from meshwright_train.finetune.data.options import Source
from meshwright_train.finetune.data.records import Notes, Record, Row
from meshwright_train.finetune.data.selection import Split, split_of, without_results

# What describes the data of a folder.
_ABOUT = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\.\w+)?|state\.json", re.IGNORECASE)


class Reader:
    """A folder or a glob does not take in what is at or under the places in `apart`, nor a run's or a model's files.

    Of files that are named as splits, it takes those for training, or if it is `for_evaluation` the held-out ones.
    """

    def __init__(self, source: Source, apart: Collection[Path | str] = (), *, for_evaluation: bool = False) -> None:
        self.source = source
        self._notes = Notes()
        self.name = redacted(str(source.path))
        self.has_validation = False
        self._hub = HubData(source) if source.hub_name else None
        self.files = self._hub.files if self._hub else files.find(source.path)
        self._is_single = [file.name for file in self.files] == [self.name]
        if not self._hub and not self._is_single:
            root = files.root_of(source.path)
            found = [file for file in without_results(self.files, root) if self._takes(file, apart)]
            self.files = self._of_its_split(found, root, for_evaluation=for_evaluation)
        if not self._hub and not self.files:
            raise UsageError(f"{source.path} has no file to train on. {' '.join(self._notes.sentences())}")

    @property
    def stamp(self) -> tuple[object, ...]:
        """Changes with the records."""
        options = self.source.model_dump(mode="json", exclude={"weight"})
        return options, [(file.name, file.stamp) for file in self.files], self._notes.examples

    def records(self, notes: Notes) -> Iterator[Record]:
        notes.update(self._notes)
        columns = Columns(self.source.columns)
        count = 0
        has_rows = False
        named = [(self.name, self._hub.rows())] if self._hub else None
        for name, items in named or ((f.name, formats.read(f, self.source.format, columns, notes)) for f in self.files):
            before = count
            for item in items:
                count = count + 1
                has_rows = has_rows or isinstance(item, Row)
                yield from records_of(item, columns, notes) if isinstance(item, Row) else [item]
            if count == before:
                notes.add("These files are empty: {}.", name)
        if not count:
            what = f"The file {self.source.path}" if self._is_single else self.source.path
            raise UsageError(f"{what} is empty: it has no text and no rows. Name one that holds the data.")
        if columns.mapping and not has_rows:
            raise UsageError(
                f"{self.source.path} has no columns, and some are set for it. Remove data.columns or move it into "
                "the source that it is for, or if this is a table, set data.format."
            )

    def _of_its_split(
        self, found: list[files.DataFile], root: PurePath, *, for_evaluation: bool
    ) -> list[files.DataFile]:
        splits: dict[Split, list[files.DataFile]] = {"train": [], "validation": [], "test": []}
        for file in found:
            splits[split_of(file, root)].append(file)
        if for_evaluation:
            return splits["validation"] or splits["test"] or found
        if not splits["train"]:  # The user has named these alone.
            return found
        self.has_validation = bool(splits["validation"])
        for file in splits["validation"] + splits["test"]:
            self._notes.add("These files are named as held-out data, and are not trained: {}.", file.name)
        return splits["train"]

    def _takes(self, file: files.DataFile, apart: Collection[Path | str]) -> bool:
        if any(self._is_in(file, place) for place in apart):
            return False
        if _ABOUT.fullmatch(PurePath(file.name).name):
            self._notes.add("These files describe the data, and are not trained: {}.", file.name)
        elif self.source.format is None and file.suffix not in formats.BY_SUFFIX:
            self._notes.add("These files are of no known kind, and are not trained: {}.", file.name)
        else:
            return True
        return False

    def _is_in(self, file: files.DataFile, place: Path | str) -> bool:
        """A place that holds the whole source, as a run's folder may, keeps nothing apart."""
        name, whole, apart = (PurePath(os.path.normpath(each)) for each in (file.name, self.source.path, place))
        return (name.is_relative_to(apart) or name.match(str(apart))) and not whole.is_relative_to(apart)
