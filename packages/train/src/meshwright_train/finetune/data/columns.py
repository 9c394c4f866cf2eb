"""Finds an example's row format and its columns: by their usual names, or as `data.columns` maps them.

Here a "column" is the name that a row format uses, such as `completion`, and a "key" is the name in the file.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright_train.finetune.data import extra_columns
from meshwright_train.finetune.data.matching import (
    Selection,
    is_pair_of_whole_texts,
    match_row_format,
    select_by_name,
    spellings_of,
)
from meshwright_train.finetune.data.records import Notes, Place, escape_controls, kind_of, normalize_name
from meshwright_train.finetune.data.row_formats import (
    ANSWER_COLUMNS,
    KIND_NAMES,
    RowFormat,
    row_format_of,
    suited_objectives,
)

#: The columns of a pre-tokenized example that hold a loss mask.
LOSS_MASK_COLUMNS = ("completion_mask", "assistant_masks", "loss_mask")
# These say how the mapped columns are to be read, and so apply even where `data.columns` does not name them.
_IMPLICIT_COLUMNS = (*LOSS_MASK_COLUMNS, "chat_template_kwargs")
# A path in braces, or a doubled brace, which stands for a single one.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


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


class Columns:
    """Selects the columns to train from each example of a source.

    Args:
        mapping: `data.columns`. Each column has a key, a dotted path into one, or a text with such paths in braces.
            If it is empty, the columns are recognised by their names.
        example: The kind of example that the objective trains on.
    """

    def __init__(self, mapping: Mapping[str, str], example: str = "text") -> None:
        self.mapping = mapping
        self._example = example
        # By whether it is a pair of whole texts, the place of the first such example.
        self._first_places: dict[bool, Place] = {}
        self._row_format = row_format_of(mapping)
        if self._row_format is None and (prompts := mapping.keys() & ANSWER_COLUMNS):
            raise UsageError(
                f"data.columns names a prompt and no answer, which is enough only for `predict` and for grpo. "
                f"It should have {min(prompts)} and {ANSWER_COLUMNS[min(prompts)]}."
            )
        if self._row_format is not None and self._row_format.example != example:
            mapped_kind = self._row_format.example
            raise UsageError(
                f"data.columns makes each row {KIND_NAMES[mapped_kind]}, and this objective needs "
                f"{KIND_NAMES[example]}. Change it, or set {suited_objectives(mapped_kind)}."
            )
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
            return match_row_format(tuple(header), None) is not None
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
            selection = select_by_name(where, example, self._example, notes)
            self._refuse_lost_prompt(where, selection)
            return selection
        columns = {column: _mapped_value(where, example, column, setting) for column, setting in self.mapping.items()}
        extra = {key: value for key, value in example.items() if normalize_name(key) not in self._mapped_names}
        for column in self._row_format.optional:
            if column in _IMPLICIT_COLUMNS:
                _adopt_column(self._row_format, column, extra, columns)
        may_have_images = "images" in self._row_format.optional and "images" not in columns
        if may_have_images and extra_columns.media_keys(extra) and extra_columns.has_placeholder(columns):
            _adopt_column(self._row_format, "images", extra, columns)
        is_trained = extra_columns.is_trained(extra, columns, where, is_mapped=True)
        for key in extra_columns.media_keys(extra):
            notes.add("These columns hold media that the model does not see, as data.columns omits them: {}.", key)
        return Selection(self._row_format, columns, is_trained)

    def _refuse_lost_prompt(self, where: Place, selection: Selection) -> None:
        self._first_places.setdefault(is_pair_of_whole_texts(selection.row_format, selection.columns), where)
        if len(self._first_places) > 1:
            raise UsageError(
                f"{self._first_places[True]}: this pair has no prompt, and others do. Add it, or remove the row."
            )


def _adopt_column(row_format: RowFormat, column: str, extra: dict[str, Any], columns: dict[str, Any]) -> None:
    """Move a column out of `extra`, under any of its spellings, and into `columns` unless it is there already."""
    keys = [key for key in extra if normalize_name(key) in spellings_of(row_format, column)]
    for key in keys:
        value = extra.pop(key)
        if value is not None:
            columns.setdefault(column, value)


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
