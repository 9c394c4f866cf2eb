"""Parquet, and the Arrow files that `datasets` saves."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from meshwright import UsageError
from meshwright.errors import summary
from meshwright_train.finetune.data import limits
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.formats.nulls import NullRestorer, Struct
from meshwright_train.finetune.data.records import Example, Place

#: How many examples are turned into Python objects at a time.
EXAMPLES_PER_BATCH = 64
_ARROW_FILE_MAGIC = b"ARROW1"


def read(file: DataFile, file_format: str) -> Iterator[Example]:
    """Read the examples of a Parquet or Arrow file.

    Args:
        file: The file.
        file_format: "parquet" or "arrow".
    """
    read_batches = _parquet_batches if file_format == "parquet" else _arrow_batches
    with file.open() as stream:
        try:
            yield from examples_of(file.name, read_batches(stream))
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise UsageError(
                f"{file.name} cannot be read as {file_format.capitalize()} ({summary(error)}). Copy or write it again."
            ) from None


def examples_of(name: str, batches: Iterable[Any]) -> Iterator[Example]:
    """Turn Arrow data into examples of Python values. A class label becomes its name.

    Args:
        name: The file's or the dataset's name, for the examples' places.
        batches: Record batches or tables, of one schema.
    """
    number = 0
    class_names = None
    null_restorer = NullRestorer()
    for batch in batches:
        if class_names is None:
            class_names = _class_names(batch.schema)
            if len(set(batch.schema.names)) < len(batch.schema.names):
                raise UsageError(f"{name} has two columns of one name. Rename one.")
        types = dict(zip(batch.schema.names, batch.schema.types, strict=True))
        for start in range(0, batch.num_rows, EXAMPLES_PER_BATCH):
            chunk = batch.slice(start, EXAMPLES_PER_BATCH)
            for index, values in enumerate(chunk.to_pylist(maps_as_pydicts="strict")):
                number += 1
                where = Place(name, "row", number)
                if chunk.nbytes > limits.MAX_CHARACTERS:
                    text_bytes = _own_bytes(chunk.slice(index, 1)) - _binary_bytes(values)
                    if text_bytes > limits.MAX_CHARACTERS:
                        raise limits.too_long_error(where)
                example = {key: _without_padding(value, types[key], where, depth=1) for key, value in values.items()}
                null_restorer.restore(example, where)
                labels = {key: names.get(example[key]) for key, names in class_names.items()}
                yield Example(where, example | labels)


def _parquet_batches(stream: IO[bytes]) -> Iterable[Any]:
    # With these options, a row group is read by the page, however large it is.
    parquet = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    metadata = parquet.schema_arrow.metadata
    batches = parquet.iter_batches(EXAMPLES_PER_BATCH, use_threads=False)
    return (batch.replace_schema_metadata(metadata) for batch in batches)


def _arrow_batches(stream: IO[bytes]) -> Iterable[Any]:
    has_random_access = stream.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    stream.seek(0)
    if not has_random_access:
        return pa.ipc.open_stream(stream)  # type: ignore[no-any-return]
    reader = pa.ipc.open_file(stream)
    return map(reader.get_batch, range(reader.num_record_batches))


def _own_bytes(example: Any) -> int:
    """The size of a slice of one example, without any dictionary that all examples share."""
    return sum(column.nbytes for column in example.columns if not pa.types.is_dictionary(column.type))


def _binary_bytes(value: Any) -> int:
    """The size of the files that a value embeds, such as images."""
    if isinstance(value, dict):
        return _binary_bytes(list(value.values()))
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return sum(map(_binary_bytes, value))
    return len(value) if isinstance(value, bytes) else 0


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """`datasets` stores a `ClassLabel` as its number, and the names in the schema's metadata."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            key: dict(enumerate(feature["names"]))
            for key, feature in features.items()
            if key in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return {}


def _without_padding(value: Any, arrow_type: Any, where: Place, depth: int) -> Any:
    """A value without the nulls that pad its structs, and with None for NaN."""
    if not isinstance(value, dict | list):
        return None if isinstance(value, float) and math.isnan(value) else value
    if depth >= limits.MAX_DEPTH:
        raise limits.too_deep_error(where)
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if isinstance(value, list):
        if value and isinstance(value[0], int):
            return value
        item_type = getattr(arrow_type, "value_type", None)
        return [_without_padding(item, item_type, where, depth + 1) for item in value]
    if not isinstance(arrow_type, pa.StructType):  # It is a map.
        item_type = getattr(arrow_type, "item_type", None)
        return {str(key): _without_padding(item, item_type, where, depth + 1) for key, item in value.items()}
    struct = Struct()
    for key, item in value.items():
        if item is not None:
            struct[key] = _without_padding(item, arrow_type.field(key).type, where, depth + 1)
    null_fields = value.keys() - struct.keys()
    struct.all_fields = tuple(value)
    struct.always_null = frozenset(key for key in null_fields if pa.types.is_null(arrow_type.field(key).type))
    return struct
