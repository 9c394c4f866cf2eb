"""Parquet, and the Arrow files that `datasets` saves."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from meshwright import UsageError
from meshwright.errors import summary
from meshwright_train.finetune.data import limits
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.formats.nulls import Arguments, Struct
from meshwright_train.finetune.data.records import Place, Row

ROWS_AT_ONCE = 64


def read(file: DataFile, kind: str) -> Iterator[Row]:
    with file.open() as stream:
        try:
            yield from rows_of(file.name, _batches(stream, kind))
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise UsageError(
                f"{file.name} cannot be read as {kind.capitalize()} ({summary(error)}). Copy or write it again."
            ) from None


def _batches(stream: IO[bytes], kind: str) -> Iterable[Any]:
    if kind == "parquet":
        # With these, a row group is read by the page, however large it is.
        table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        metadata = table.schema_arrow.metadata
        return (each.replace_schema_metadata(metadata) for each in table.iter_batches(ROWS_AT_ONCE, use_threads=False))
    is_seekable = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not is_seekable:
        return pa.ipc.open_stream(stream)  # type: ignore[no-any-return]
    reader = pa.ipc.open_file(stream)
    return map(reader.get_batch, range(reader.num_record_batches))


def rows_of(name: str, batches: Iterable[Any]) -> Iterator[Row]:
    number = 0
    classes = None
    arguments = Arguments()
    for batch in batches:
        if classes is None:
            classes = _class_names(batch.schema)
            if len(set(batch.schema.names)) < len(batch.schema.names):
                raise UsageError(f"{name} has two columns of one name. Rename one.")
        kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
        for start in range(0, batch.num_rows, ROWS_AT_ONCE):
            part = batch.slice(start, ROWS_AT_ONCE)
            for index, values in enumerate(part.to_pylist(maps_as_pydicts="strict")):
                where = Place(name, "row", number := number + 1)
                if part.nbytes > limits.CHARACTERS and _characters(part.slice(index, 1)) > limits.CHARACTERS:
                    raise limits.too_long(where)
                row = {key: _plain(value, kinds[key], where, 1) for key, value in values.items()}
                arguments.restore(row, where)
                yield Row(where, row | {key: names.get(row[key]) for key, names in classes.items()})


def _characters(row: Any) -> int:
    """In bytes, and not of a dictionary that all rows share."""
    return sum(column.nbytes for column in row.columns if not pa.types.is_dictionary(column.type))


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """`datasets` stores a class as its number, and the names apart."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            key: dict(enumerate(feature["names"]))
            for key, feature in features.items()
            if key in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def _plain(value: Any, kind: Any, where: Place, depth: int) -> Any:
    """Without the nulls that pad a struct. `kind` is the value's Arrow type."""
    if not isinstance(value, dict | list):
        return None if isinstance(value, float) and value != value else value
    if depth >= limits.DEPTH:
        raise limits.too_deep(where)
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, list):
        inner = getattr(kind, "value_type", None)
        return value if value and isinstance(value[0], int) else [_plain(x, inner, where, depth + 1) for x in value]
    if not isinstance(kind, pa.StructType):
        inner = getattr(kind, "item_type", None)
        return {str(key): _plain(item, inner, where, depth + 1) for key, item in value.items()}
    filled = {key: item for key, item in value.items() if item is not None}
    struct = Struct({key: _plain(item, kind.field(key).type, where, depth + 1) for key, item in filled.items()})
    struct.every = tuple(value)
    struct.unset = frozenset(key for key in value.keys() - filled.keys() if pa.types.is_null(kind.field(key).type))
    return struct
