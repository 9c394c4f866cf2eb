"""Decides a file's format, and reads it a row at a time."""

import re
from collections.abc import Iterator
from contextlib import closing

from meshwright import UsageError
from meshwright_train.finetune.data.columns import Columns
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.formats import delimited, json_rows, plain, shards
from meshwright_train.finetune.data.records import Notes, Place, Record, Row

BY_SUFFIX = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
    ".arrow": "arrow",
    ".npy": "npy",
    ".bin": "bin",
}
_JSON_ROW = re.compile(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:')
_BY_START = {b"PAR1": "parquet", b"\x93NUM": "npy"}


def read(file: DataFile, asked: str | None, columns: Columns, notes: Notes) -> Iterator[Row | Record]:
    kind = asked or _recognise(file, columns)
    if kind == "text":
        return plain.parts(Place(file.name), file.blocks())
    if kind == "json":
        return json_rows.read(file, notes)
    if kind in ("csv", "tsv"):
        return delimited.read(file, columns, notes, tabs=kind == "tsv")
    if kind in ("parquet", "arrow"):
        from meshwright_train.finetune.data.formats import columnar

        return columnar.read(file, kind)
    return shards.read(file, kind)


def _recognise(file: DataFile, columns: Columns) -> str:
    """Rows under the name of a text, or from a pipe, must not be trained with their braces and delimiters."""
    if file.suffix and file.suffix not in BY_SUFFIX:
        raise UsageError(
            f"{file.name} is of a kind that is not read. Save it as text, JSON, JSON Lines, CSV, TSV or Parquet, or "
            "if it is one of these, set data.format."
        )
    if file.suffix not in ("", ".txt", ".text"):
        return BY_SUFFIX[file.suffix]
    with file.open() as stream:
        if kind := _BY_START.get(stream.read(4)):
            return kind
    with closing(file.blocks()) as blocks:
        start = next(blocks, "")
    if _JSON_ROW.match(start):
        return "json"
    return "csv" if delimited.begins_with_header(start, columns) else "text"
