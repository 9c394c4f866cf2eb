"""File formats: detects a file's format, and reads the file an example at a time."""

import re
from collections.abc import Iterator
from contextlib import closing

from meshwright import UsageError
from meshwright_train.finetune.data.columns import Columns
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.formats import delimited, json_stream, plain, shards
from meshwright_train.finetune.data.records import Example, Notes, Place, Record

#: The file format that each extension stands for.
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
_BY_MAGIC = {b"PAR1": "parquet", b"\x93NUM": "npy"}
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:')


def read(file: DataFile, file_format: str | None, columns: Columns, notes: Notes) -> Iterator[Example | Record]:
    """Read a file. A table or JSON gives examples, which are still to be parsed, and text or a shard gives records.

    Args:
        file: The file.
        file_format: `data.format`, or None to detect it.
        columns: Tells a table's header from other lines.
        notes: Told of what is skipped.
    """
    file_format = file_format or _detect_format(file, columns)
    if file_format == "text":
        return plain.chunks(Place(file.name), file.blocks())
    if file_format == "json":
        return json_stream.read(file, notes)
    if file_format in ("csv", "tsv"):
        return delimited.read(file, columns, notes, prefers_tabs=file_format == "tsv")
    if file_format in ("parquet", "arrow"):
        from meshwright_train.finetune.data.formats import columnar

        return columnar.read(file, file_format)
    return shards.read(file, file_format)


def _detect_format(file: DataFile, columns: Columns) -> str:
    """A pipe or a .txt file may hold examples, which must not be trained with their braces and delimiters."""
    if file.suffix and file.suffix not in BY_SUFFIX:
        raise UsageError(
            f"{file.name} is of a kind that is not read. Save it as text, JSON, JSON Lines, CSV, TSV or Parquet, or "
            "if it is one of these, set data.format."
        )
    if file.suffix not in ("", ".txt", ".text"):
        return BY_SUFFIX[file.suffix]
    with file.open() as stream:
        magic = stream.read(4)
    if magic in _BY_MAGIC:
        return _BY_MAGIC[magic]
    with closing(file.blocks()) as blocks:
        first_block = next(blocks, "")
    if _JSON_START.match(first_block):
        return "json"
    return "csv" if delimited.begins_with_header(first_block, columns) else "text"
