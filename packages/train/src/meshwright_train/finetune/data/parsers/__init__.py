"""Parses an example into a record, by its row format. The modules here are the row formats that come built in."""

from collections.abc import Iterator, Mapping
from typing import Any

from meshwright import UsageError
from meshwright.errors import PluginError, listing
from meshwright_train.finetune.data import extra_columns, messages
from meshwright_train.finetune.data.columns import Columns
from meshwright_train.finetune.data.parsers.sft import BuiltIn
from meshwright_train.finetune.data.records import (
    Answers,
    Chat,
    Example,
    Notes,
    Place,
    Record,
    Text,
    escape_controls,
    kind_of,
)
from meshwright_train.finetune.data.row_formats import RowFormat, row_format_of


def records_of(example: Example, columns: Columns, notes: Notes) -> Iterator[Record]:
    """Parse an example. It gives one record, unless it is a long text, which comes in chunks.

    Args:
        example: The example, as its file holds it.
        columns: Selects its columns.
        notes: Told of what is skipped or empty.
    """
    where, value = example
    if not columns.mapping:
        value = _wrap_bare_value(value)
    if not isinstance(value, dict):
        kind = "null" if value is None else kind_of(value)
        raise UsageError(f'{where}: a row should be an object, such as {{"text": "..."}}, not {kind}.')

    selection = columns.select(where, value, notes)
    if not selection.is_trained:
        yield Text(where, "")
    elif isinstance(selection.row_format, BuiltIn):
        yield from _parse(where, selection.row_format, selection.columns, notes)
    else:
        row_format, rewritten = _rewrite(where, selection.row_format, selection.columns)
        yield from _parse(where, row_format, dict(rewritten), notes)


def _parse(where: Place, row_format: BuiltIn, columns: dict[str, Any], notes: Notes) -> Iterator[Record]:
    if row_format.example != "text":
        extra_columns.refuse_media(columns, where)
    for record in row_format.records(where, columns, notes):
        answers = record.answers if isinstance(record, Answers) else ()
        if any(isinstance(answer, Chat) and answer.images for answer in answers):
            raise UsageError(
                f"{where}: it has an image, and pairs and labelled answers are trained on text only. Remove such "
                "rows, or train on the better answers with sft."
            )
        yield record


def _rewrite(where: Place, row_format: RowFormat, columns: dict[str, Any]) -> tuple[BuiltIn, Mapping[str, Any]]:
    try:
        rewritten = row_format.parse(columns)
    except ValueError as error:
        raise UsageError(f"{where}: {escape_controls(str(error))}") from error
    built_in = row_format_of(rewritten)
    if not isinstance(built_in, BuiltIn) or built_in.example != row_format.example:
        raise PluginError(
            f"{type(row_format).__name__}.parse gave {listing(rewritten)}, which is no built-in row format of the "
            f"kind {row_format.example!r}."
        )
    return built_in, rewritten


def _wrap_bare_value(value: Any) -> Any:
    """A list of messages or a string stands for an example with that one column."""
    if isinstance(value, list) and value and messages.is_message(value[0]):
        return {"messages": value}
    if isinstance(value, str):
        return {"text": value}
    return value
