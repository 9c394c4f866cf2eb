"""Finds an example's row format and its columns: by their usual names, or as `data.columns` maps them.

Here a "column" is the name that a row format uses, such as `completion`, and a "key" is the name in the file.
"""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from meshwright import UsageError
from meshwright.errors import listing, suggest
from meshwright_train.finetune.data import extra_columns
from meshwright_train.finetune.data.column_hints import ANSWER_NAMES, suggest_mapping
from meshwright_train.finetune.data.records import Notes, Place, escape_controls, kind_of, normalize_name


class RowFormat(NamedTuple):
    """The columns that an example of some row format must have, and those that it may have."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


#: The columns of a pre-tokenized example that hold a loss mask.
LOSS_MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")
_TOKEN_COLUMNS = ("labels", "attention_mask", "segment_ids", "position_ids", "seq_lengths", *LOSS_MASK_COLUMNS)
_CHAT_COLUMNS = ("system", "tools", "chat_template_kwargs", "enable_thinking")
#: The row formats by name. An example has the first one whose required columns it has.
ROW_FORMATS = {
    "tokens": RowFormat(("input_ids",), _TOKEN_COLUMNS),
    "chat": RowFormat(("messages",), _CHAT_COLUMNS),
    "completion": RowFormat(("prompt", "completion"), _CHAT_COLUMNS),
    "alpaca": RowFormat(("instruction", "output"), ("input", "history", *_CHAT_COLUMNS)),
    "exchange": RowFormat(("user", "assistant"), _CHAT_COLUMNS),
    "text": RowFormat(("text",)),
}
_ALIASES = {
    "messages": ("conversations", "conversation"),
    "completion": ("response",),
    "output": ("response",),
    "input": ("context",),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "assistant_masks": ("assistant_mask", "assistant_tokens_mask"),
    "loss_mask": (
        "loss_masks",
        "loss_weights",
        "loss_weight",
        "label_mask",
        "target_mask",
        "response_mask",
        "action_mask",
    ),
}
# These say how the mapped columns are to be read, and so apply even where `data.columns` does not name them.
_IMPLICIT_COLUMNS = (*LOSS_MASK_COLUMNS, "chat_template_kwargs")
# A path in braces, or a doubled brace, which stands for a single one.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def row_format_of(columns: Iterable[str]) -> str | None:
    """The name of the row format that some columns make, with none left over.

    Args:
        columns: Names as the row formats spell them.

    >>> row_format_of(["prompt", "completion", "system"]), row_format_of(["prompt"])
    ('completion', None)
    """
    given = set(columns)
    for name, (required, optional) in ROW_FORMATS.items():
        if set(required) <= given <= {*required, *optional}:
            return name
    return None


def as_text(value: Any, where: object, name: str) -> str:
    """A column's value as text. A number or a boolean is spelt as in JSON, and null or a container is refused.

    Args:
        value: The value.
        where: Its place, for errors.
        name: What an error calls it.
    """
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, list | dict | bytes):
        kind = "empty (null)" if value is None else f"a {kind_of(value)}"
        raise UsageError(f"{where}: {name} should be text, and it is {kind}. Mend the row, or set data.columns.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


class Selection(NamedTuple):
    """An example's row format, the values of that format's columns, and whether its extra columns let it be trained."""

    row_format: str
    columns: dict[str, Any]
    is_trained: bool


class _Match(NamedTuple):
    """A row format that some keys fit."""

    row_format: str
    key_by_column: dict[str, str]
    extra_keys: list[str]


class Columns:
    """Selects the columns to train from each example of a source.

    Args:
        mapping: `data.columns`. Each column has a key, a dotted path into one, or a text with such paths in braces.
            If it is empty, the columns are recognised by their names.
    """

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self.mapping = mapping
        self._row_format = row_format_of(mapping)
        self._mapped_names: set[str] = set()
        for setting in mapping.values():
            for path in (setting, *_placeholders(setting)):
                self._mapped_names.add(normalize_name(path))
                self._mapped_names.add(normalize_name(path.partition(".")[0]))

    def are_in(self, header: list[str]) -> bool:
        """Whether a table's header has the mapped columns, or without a mapping those of some row format.

        Args:
            header: The cells of a line that may be the header.
        """
        if not self.mapping:
            return _match_row_format(tuple(header)) is not None
        names = set(map(normalize_name, header))
        for column, setting in self.mapping.items():
            if _may_be_literal(column, setting) or normalize_name(setting) in names:
                continue
            paths = _placeholders(setting)
            if not paths or any(normalize_name(path) not in names for path in paths):
                return False
        return True

    def select(self, where: Place, example: dict[str, Any], notes: Notes) -> Selection:
        """Find an example's row format and columns.

        Args:
            where: The example's place.
            example: Its values by key.
            notes: Told of the keys that are not trained on.
        """
        if self._row_format is None:
            return _select_by_name(where, example, notes)
        columns = {column: _mapped_value(where, example, column, setting) for column, setting in self.mapping.items()}
        extra = {key: value for key, value in example.items() if normalize_name(key) not in self._mapped_names}
        for column in ROW_FORMATS[self._row_format].optional:
            if column in _IMPLICIT_COLUMNS:
                _adopt_column(column, extra, columns)
        return Selection(self._row_format, columns, extra_columns.is_trained(extra, columns, where, is_mapped=True))


def _spellings(column: str) -> tuple[str, ...]:
    return column, *_ALIASES.get(column, ())


def _adopt_column(column: str, extra: dict[str, Any], columns: dict[str, Any]) -> None:
    """Move a column out of `extra`, under any of its spellings, and into `columns` unless it is there already."""
    keys = [key for key in extra if normalize_name(key) in _spellings(column)]
    for key in keys:
        value = extra.pop(key)
        if value is not None:
            columns.setdefault(column, value)


def _select_by_name(where: Place, example: dict[str, Any], notes: Notes) -> Selection:
    extra_columns.refuse_preferences(example, where)
    present_keys = tuple(key for key, value in example.items() if value is not None)
    filled_keys = tuple(key for key in present_keys if example[key] != "")
    match = _match_row_format(present_keys)
    if match is None:
        raise _no_row_format_error(where, example, is_blank=not filled_keys)
    if not any(key in filled_keys for key in match.key_by_column.values()):
        # Where examples of several row formats share a table, each leaves the others' cells empty.
        match = _match_row_format(filled_keys) or match
    _refuse_second_spelling(where, match)
    if match.row_format == "text":
        _refuse_text_with_answer(where, example, match.key_by_column["text"], filled_keys)
    columns = {column: example[key] for column, key in match.key_by_column.items()}
    extra = {key: example[key] for key in match.extra_keys}
    is_trained = extra_columns.is_trained(extra, columns, where, is_mapped=False)
    for key in match.extra_keys:
        notes.add("These columns are not trained on: {}.", key)
    return Selection(match.row_format, columns, is_trained)


@lru_cache(maxsize=256)
def _match_row_format(keys: tuple[str, ...]) -> _Match | None:
    key_by_name = {normalize_name(key): key for key in reversed(keys)}
    for row_format, (required, optional) in ROW_FORMATS.items():
        key_by_column = {}
        for column in required + optional:
            if names := [name for name in _spellings(column) if name in key_by_name]:
                key_by_column[column] = key_by_name[names[0]]
        if all(column in key_by_column for column in required):
            return _Match(row_format, key_by_column, [key for key in keys if key not in key_by_column.values()])
    return None


def _refuse_second_spelling(where: Place, match: _Match) -> None:
    for key in match.extra_keys:
        if normalize_name(key) in map(normalize_name, match.key_by_column.values()):
            raise UsageError(f"{where}: {key!r} is there twice, in different spellings. Remove one.")


def _refuse_text_with_answer(where: Place, example: dict[str, Any], text_key: str, filled_keys: Iterable[str]) -> None:
    for key in filled_keys:
        if normalize_name(key) in ANSWER_NAMES:
            text_alone = escape_controls(shlex.quote(f"data.columns.text={text_key}"))
            raise UsageError(
                f"{where}: this row has a text and {key!r}. Is the model to answer the one with the other? "
                f"Then {suggest_mapping(example)} To train the text alone, pass --set {text_alone}."
            )


def _no_row_format_error(where: Place, example: dict[str, Any], *, is_blank: bool) -> UsageError:
    if match := _match_row_format(tuple(example)):
        required_keys = (match.key_by_column[column] for column in ROW_FORMATS[match.row_format].required)
        null_key = next(key for key in required_keys if example[key] is None)
        return UsageError(f"{where}: {escape_controls(null_key)} is empty (null). Fill it, or remove the row.")
    keys = listing((repr(key[:40]) for key in example), 12) or "no columns"
    remedy = "Fill the row, or remove it." if is_blank else f"To say what is trained, {suggest_mapping(example)}"
    if any(len(key) > 40 or "?" in key for key in example):
        remedy = f"If those are no names, add a header line. {remedy}"
    return UsageError(f"{where}: this row is of no known form: it has {keys}. {remedy}")


def _mapped_value(where: Place, example: dict[str, Any], column: str, setting: str) -> Any:
    """The value of one entry of `data.columns`. A key that is spelt like a text with braces is still a key."""
    is_text = _placeholders(setting) or _may_be_literal(column, setting)
    if not is_text or normalize_name(setting) in map(normalize_name, example):
        return _look_up(where, example, setting)

    def fill(placeholder: re.Match[str]) -> str:
        if path := placeholder[1]:
            return as_text(_look_up(where, example, path), where, path)
        return "{" if placeholder[0] == "{{" else "}"

    return _PLACEHOLDER.sub(fill, setting)


def _look_up(where: Place, container: Any, path: str) -> Any:
    """The value at a dotted path into a dict or a list. A key that has the dots in its name comes first."""
    is_dict = isinstance(container, dict)
    keys = list(map(str, container if is_dict else range(len(container))))
    head, _, tail = path.partition(".")
    for name, rest in ((path, ""), (head, tail)):
        if key := _find_key(name, keys):
            value = container[key if is_dict else int(key)]
            if not rest:
                return value
            return _look_up(where, value if isinstance(value, dict | list) else {}, rest)
    hint = escape_controls(suggest(path, keys))
    raise UsageError(f"{where}: data.columns names {path!r}, which this row lacks. {hint}")


def _find_key(name: str, keys: list[str]) -> str | None:
    if name in keys:
        return name
    return next((key for key in keys if normalize_name(key) == normalize_name(name)), None)


def _may_be_literal(column: str, setting: str) -> bool:
    """Only a system prompt may. For any other column, the same text in every example is likelier a misspelt key."""
    return column == "system" and " " in setting


def _placeholders(setting: str) -> list[str]:
    return [path for path in _PLACEHOLDER.findall(setting) if path]
