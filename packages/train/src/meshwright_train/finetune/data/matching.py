"""Recognises an example's row format by the names of its columns, or says why it suits no format of the objective."""

import shlex
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from meshwright import UsageError
from meshwright.errors import listing
from meshwright_train.finetune.data import extra_columns
from meshwright_train.finetune.data.column_hints import ANSWER_NAMES, suggest_mapping
from meshwright_train.finetune.data.records import Notes, Place, escape_controls, normalize_name
from meshwright_train.finetune.data.row_formats import KIND_NAMES, RowFormat, row_formats, suited_objectives


class Selection(NamedTuple):
    """An example's row format, the values of that format's columns, and whether its extra columns let it be trained."""

    row_format: RowFormat
    columns: dict[str, Any]
    is_trained: bool


class Match(NamedTuple):
    """A row format that some keys fit."""

    row_format: RowFormat
    key_by_column: dict[str, str]
    extra_keys: list[str]


def spellings_of(row_format: RowFormat, column: str) -> tuple[str, ...]:
    return row_format.spellings.get(column, (column,))


def match_row_format(keys: tuple[str, ...], kind: str | None) -> Match | None:
    """The first row format of a kind, or of any, whose required columns are among these keys."""
    return _first_match(keys, tuple(row_formats(kind)))


@lru_cache(maxsize=256)
def _first_match(keys: tuple[str, ...], candidates: tuple[RowFormat, ...]) -> Match | None:
    key_by_name = {normalize_name(key): key for key in reversed(keys)}
    for row_format in candidates:
        key_by_column = {}
        for column in row_format.required + row_format.optional:
            if names := [name for name in spellings_of(row_format, column) if name in key_by_name]:
                key_by_column[column] = key_by_name[names[0]]
        if all(column in key_by_column for column in row_format.required):
            return Match(row_format, key_by_column, [key for key in keys if key not in key_by_column.values()])
    return None


def suggested_kind(examples: Iterable[Any], preferred: str | None = None) -> str:
    """The kind of example that some data look like, when no objective says which is wanted.

    The first example decides, but for answers that are all labelled good: those are a file for SFT.

    Args:
        examples: The values that the files hold. They are read only as far as is needed.
        preferred: The kind to take if the first example fits it at all.
    """
    for number, example in enumerate(examples):
        if not isinstance(example, dict):
            break
        present_keys = tuple(key for key, value in example.items() if value is not None)
        if preferred is not None and match_row_format(present_keys, preferred):
            return preferred
        filled_keys = tuple(key for key in present_keys if example[key] != "")
        match = match_row_format(filled_keys, None) or match_row_format(present_keys, None)
        if match is None:
            break
        if match.row_format.example != "labelled_answer" or "label" not in match.key_by_column:
            return "text" if number else match.row_format.example

        label = str(example[match.key_by_column["label"]]).strip().lower()
        if label != "true":  # A label of 0 or 1 may as well be a class's number.
            return "labelled_answer" if label == "false" else "text"
    return "text"


def is_pair_of_whole_texts(row_format: RowFormat, columns: dict[str, Any]) -> bool:
    """Whether an example is two texts with no prompt beside them, which is also what a pair that lost it looks like."""
    if row_format.required != ("chosen", "rejected"):
        return False
    return isinstance(columns["chosen"], str) and not columns["chosen"].lstrip().startswith("[{")


def select_by_name(where: Place, example: dict[str, Any], kind: str, notes: Notes) -> Selection:
    """Find an example's row format, among those of the kind that the objective trains on, and its columns."""
    if kind != "preference":
        extra_columns.refuse_preferences(example, where)
    present_keys = tuple(key for key, value in example.items() if value is not None)
    filled_keys = tuple(key for key in present_keys if example[key] != "")
    match = match_row_format(present_keys, kind)
    if match is None:
        raise _no_row_format_error(where, example, kind, is_blank=not filled_keys)
    if not any(key in filled_keys for key in match.key_by_column.values()):
        # Where examples of several row formats share a table, each leaves the others' cells empty.
        match = match_row_format(filled_keys, kind) or match

    _refuse_second_spelling(where, match)
    columns = {column: example[key] for column, key in match.key_by_column.items()}
    extra = {key: example[key] for key in match.extra_keys}
    if match.row_format.required == ("text",):
        _refuse_text_with_answer(where, example, match.key_by_column["text"], filled_keys)
    if kind == "labelled_text" and _has_null_label(example):
        raise _no_row_format_error(where, example, kind, is_blank=False)  # A null name must not give way to a number.
    if is_pair_of_whole_texts(match.row_format, columns):
        _refuse_unknown_prompt(where, example, match, columns)

    is_trained = extra_columns.is_trained(extra, columns, where, is_mapped=False)
    for key in match.extra_keys:
        notes.add("These columns are not trained on: {}.", key)
    return Selection(match.row_format, columns, is_trained)


def _has_null_label(example: dict[str, Any]) -> bool:
    match = match_row_format(tuple(example), "labelled_text")
    return match is not None and any(example[match.key_by_column[name]] is None for name in match.row_format.required)


def _refuse_second_spelling(where: Place, match: Match) -> None:
    for key in match.extra_keys:
        if normalize_name(key) in map(normalize_name, match.key_by_column.values()):
            raise UsageError(f"{where}: {key!r} is there twice, in different spellings. Remove one.")


def _refuse_text_with_answer(where: Place, example: dict[str, Any], text_key: str, filled_keys: Iterable[str]) -> None:
    for key in filled_keys:
        if normalize_name(key) not in ANSWER_NAMES:
            continue
        text_alone = escape_controls(shlex.quote(f"data.columns.text={text_key}"))
        message = (
            f"{where}: this row has a text and {key!r}. Is the model to answer the one with the other? "
            f"Then {suggest_mapping(example)} To train the text alone, pass --set {text_alone}."
        )
        if match_row_format(tuple(example), "labelled_text"):
            message += " To train a classifier, pass --set objective.name=classify."
        raise UsageError(message)


def _refuse_unknown_prompt(where: Place, example: dict[str, Any], match: Match, columns: dict[str, Any]) -> None:
    """Two texts are taken to begin with their prompt. Beside a third text or a null prompt, they likelier do not."""
    with_nulls = match_row_format(tuple(example), "preference")
    if with_nulls is not None and with_nulls.row_format is not match.row_format:
        raise _no_row_format_error(where, example, "preference", is_blank=False)
    for key in match.extra_keys:
        value = example[key]
        if isinstance(value, str) and " " in value.strip() and value.strip() not in columns["chosen"]:
            raise UsageError(
                f"{where}: is {key!r} this pair's prompt? Name the prompt, chosen and rejected in data.columns, or "
                "only those two if they begin with their prompt."
            )


def _no_row_format_error(where: Place, example: dict[str, Any], kind: str, *, is_blank: bool) -> UsageError:
    if match := match_row_format(tuple(example), kind):
        required_keys = (match.key_by_column[column] for column in match.row_format.required)
        null_key = next(key for key in required_keys if example[key] is None)
        return UsageError(f"{where}: {escape_controls(null_key)} is empty (null). Fill it, or remove the row.")

    keys = listing((repr(key[:40]) for key in example), 12) or "no columns"
    if is_blank:
        remedy = "Fill the row, or remove it."
    elif kind == "text":
        remedy = f"To say what is trained, {suggest_mapping(example)}"
        if "prompt" in map(normalize_name, example):
            remedy += f" To learn from rewards, set {suited_objectives('prompt')}."
    else:
        usual = next(row_format for row_format in row_formats(kind) if row_format.required[0] in ("prompt", "text"))
        remedy = f"Name the columns that hold its {' and '.join(usual.required)} in data.columns."

    other = match_row_format(tuple(example), None)
    if other is not None and kind != "text":
        suited = other.row_format.example
        return UsageError(
            f"{where}: this row is {KIND_NAMES[suited]}, and this objective needs {KIND_NAMES[kind]}. "
            f"It suits {suited_objectives(suited)}. Otherwise, {remedy[0].lower()}{remedy[1:]}"
        )
    if any(len(key) > 40 or "?" in key for key in example):
        remedy = f"If those are no names, add a header line. {remedy}"
    return UsageError(f"{where}: this row is of no known form: it has {keys}. {remedy}")
