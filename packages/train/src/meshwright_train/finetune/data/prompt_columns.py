"""Selects the columns of rows that are to be answered. They may be of any kind, and may lack their answer."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data.column_hints import ANSWER_NAMES
from meshwright_train.finetune.data.columns import Columns
from meshwright_train.finetune.data.extra_columns import media_keys
from meshwright_train.finetune.data.matching import Selection, match_row_format, suggested_kind
from meshwright_train.finetune.data.messages import is_message
from meshwright_train.finetune.data.records import Notes, Place, normalize_name
from meshwright_train.finetune.data.row_formats import ANSWER_COLUMNS, row_format_of

_PROMPT_NAMES = ("prompt", "question", "query", "problem")
_EXPECTED_NAMES = ("expected", "expected_output", "reference", *ANSWER_NAMES)
# The key that an example is given for an answer that it lacks.
_NO_ANSWER = "\0"


class PromptColumns(Columns):
    """Each example is selected as its own kind would be in training. A missing answer becomes an empty one.

    Args:
        mapping: As for `Columns`.
        keeps_extra: Whether the caller reads the other columns, so that they need no warning.

    Attributes:
        had_messages: Whether the last example gave its prompt as messages.
    """

    def __init__(self, mapping: Mapping[str, str], *, keeps_extra: bool = False) -> None:
        super().__init__({})
        self.had_messages = False
        self._keeps_extra = keeps_extra
        self.mapping = mapping
        self._given = dict(mapping)
        if row_format_of(mapping) is None:
            self._given |= {ANSWER_COLUMNS[column]: _NO_ANSWER for column in mapping if column in ANSWER_COLUMNS}
        self._selectors: dict[Any, Columns] = {}

    def are_in(self, header: list[str]) -> bool:
        example = dict.fromkeys(header, "")
        if self.mapping:
            return self._selector(self._mapping_for(example)).are_in([*header, _NO_ANSWER])
        return match_row_format(tuple(_completed(example)), None) is not None

    def select(self, where: Place, example: dict[str, Any], notes: Notes) -> Selection:
        if self.mapping:
            selection = self._selector(self._mapping_for(example)).select(where, example | {_NO_ANSWER: ""}, notes)
        else:
            example = _completed(example)
            kind = suggested_kind([example])
            notes = Notes() if self._keeps_extra else notes
            selection = self._selector({}, kind).select(where, _without_extra(example, kind, notes), notes)
        given = (selection.columns.get(column) for column in ("prompt", "input", "chosen"))
        self.had_messages = "messages" in selection.columns or any(isinstance(value, list | dict) for value in given)
        return selection._replace(is_trained=True)

    def fits(self, example: Any) -> bool:
        """Whether an example has the mapped columns, but perhaps for its answer."""
        with suppress(UsageError):
            return isinstance(example, dict) and bool(self.select(Place(""), example, Notes()))
        return False

    def _mapping_for(self, example: dict[str, Any]) -> dict[str, str]:
        """A plain key that is absent or null is a missing answer. A path or a text in braces must be there."""
        mapping = dict(self._given)
        filled = {normalize_name(key) for key, value in example.items() if value is not None}
        for column in ("label", *ANSWER_COLUMNS.values()):
            setting = mapping.get(column)
            if setting is None or "{" in setting:
                continue
            if normalize_name(setting) in filled or normalize_name(setting.partition(".")[0]) in filled:
                continue
            if column == "label":
                del mapping[column]
            else:
                mapping[column] = _NO_ANSWER
        return mapping

    def _selector(self, mapping: dict[str, str], kind: str = "text") -> Columns:
        row_format = row_format_of(mapping)
        kind = kind if row_format is None else row_format.example
        key = (kind, *mapping.items())
        if key not in self._selectors:
            self._selectors[key] = Columns(mapping, kind)
        return self._selectors[key]


def _without_extra(example: dict[str, Any], kind: str, notes: Notes) -> dict[str, Any]:
    """Columns such as `label` or `weight` say how an answer is to be trained, and nothing about a prompt."""
    match = match_row_format(tuple(key for key, value in example.items() if value not in (None, "")), kind)
    match = match or match_row_format(tuple(key for key, value in example.items() if value is not None), kind)
    if match is None or kind != "text" or match.row_format.required == ("text",):
        return example
    kept_names = {normalize_name(key) for key in (*match.key_by_column.values(), *media_keys(example))}
    extra_keys = [key for key in match.extra_keys if normalize_name(key) not in kept_names]
    for key in extra_keys:
        notes.add("These columns are not trained on: {}.", key)
    return {key: value for key, value in example.items() if key not in extra_keys}


def _completed(example: dict[str, Any]) -> dict[str, Any]:
    """The example in a row format of training: as it is if it has one, or else with an answer, which may be empty."""
    present = {key: value for key, value in example.items() if value is not None}
    key_by_name = {normalize_name(key): key for key in present}
    if "prompt" in key_by_name and "text" in key_by_name:  # The text is what the prompt was made from.
        del present[key_by_name.pop("text")]
        example = present
    match = match_row_format(tuple(present), None)
    if match is not None:
        is_unlabelled = match.row_format.example == "labelled_text" and example[match.key_by_column["label"]] == ""
        is_bare_text = match.row_format.required == ("text",)
        if is_unlabelled:
            return {"text": example[match.key_by_column["text"]]}
        return present if is_bare_text else example
    prompt_key = next((key_by_name[name] for name in _PROMPT_NAMES if name in key_by_name), None)
    if prompt_key is not None:
        present["prompt"] = present.pop(prompt_key)
        key_by_name["prompt"] = "prompt"
    if "sentence" in key_by_name and len(present) == 1:
        return {"text": present[key_by_name["sentence"]]}
    for prompt_column, answer_column in ANSWER_COLUMNS.items():
        if prompt_column in key_by_name:
            candidates = (key_by_name[name] for name in _EXPECTED_NAMES if name in key_by_name)
            expected_key = next((key for key in candidates if _may_be_answer(present[key])), None)
            expected = "" if expected_key is None else present.pop(expected_key)
            return present | {answer_column: expected}
    return example


def _may_be_answer(value: Any) -> bool:
    """Not a structure, such as test cases, which only a reward function can read."""
    first = value[0] if isinstance(value, list) and value else value
    return is_message(first) or not isinstance(value, list | dict | bytes)
