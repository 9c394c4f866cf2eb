"""Finds the columns of a row that are trained: by their usual names, or as the plan maps them."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from meshwright import UsageError
from meshwright.errors import listing, suggest
from meshwright_train.finetune.data import meanings
from meshwright_train.finetune.data.records import Notes, Place, folded, inert

#: The parts of a row of token ids that say which are trained.
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_OF_CHATS = ("system", "tools", "chat_template_kwargs", "enable_thinking")
#: Each form's parts: those that it needs, and those that it may have. A row has the first form that it can.
FORMS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "tokens": (("input_ids",), ("labels", "attention_mask", "segment_ids", "position_ids", "seq_lengths", *MASKS)),
    "chat": (("messages",), _OF_CHATS),
    "completion": (("prompt", "completion"), _OF_CHATS),
    "alpaca": (("instruction", "output"), ("input", "history", *_OF_CHATS)),
    "exchange": (("user", "assistant"), _OF_CHATS),
    "text": (("text",), ()),
}
_OTHER_NAMES = {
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
# For suggestions, and to tell that a text may be a question.
_QUESTIONS = ("question", "query", "problem", "input", "prompt", "instruction", "source", "text", "sentence")
_ANSWERS = (
    *("answer", "solution", "output", "response", "completion", "target", "summary", "category", "label_text"),
    *("label_name", "label", "labels", "class", "intent", "sentiment"),
)
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def form_with(parts: Iterable[str]) -> str | None:
    """The form that these parts make, with none left over."""
    given = set(parts)
    return next((form for form, (needs, may) in FORMS.items() if {*needs} <= given <= {*needs, *may}), None)


def as_text(value: Any, where: object, name: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, list | dict | bytes):
        what = "empty (null)" if value is None else f"a {type(value).__name__}"
        raise UsageError(f"{where}: {name} should be text, and it is {what}. Mend the row, or set data.columns.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


class Picked(NamedTuple):
    """A row's form, its parts, and whether its other columns let it be trained."""

    form: str
    parts: dict[str, Any]
    is_trained: bool


class Columns:
    """In `mapping`, each part has a column's name, a dotted path into one, or a text with such names in braces."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self.mapping = mapping
        self._form = form_with(mapping)
        paths = [path for value in mapping.values() for path in (value, *_fields(value))]
        self._named = {folded(name) for path in paths for name in (path, path.partition(".")[0])}

    def are_in(self, header: list[str]) -> bool:
        if not self.mapping:
            return _recognise(tuple(header)) is not None
        names = set(map(folded, header))
        wanted = (value for part, value in self.mapping.items() if not _may_be_literal(part, value))
        return all(folded(value) in names or {*map(folded, _fields(value) or [value])} <= names for value in wanted)

    def pick(self, where: Place, row: dict[str, Any], notes: Notes) -> Picked:
        """Find a row's parts.

        Args:
            where: The row's place.
            row: Its columns.
            notes: Told of the columns that are not trained.
        """
        if self._form is None:
            return self._recognised(where, row, notes)
        parts = {part: self._mapped(where, row, part, value) for part, value in self.mapping.items()}
        others = {key: value for key, value in row.items() if folded(key) not in self._named}
        # These say how the mapped parts are to be read, and so hold unless they are mapped themselves.
        for part in (part for part in FORMS[self._form][1] if part in (*MASKS, "chat_template_kwargs")):
            for key in [key for key in others if folded(key) in (part, *_OTHER_NAMES.get(part, ()))]:
                if (value := others.pop(key)) is not None:
                    parts.setdefault(part, value)
        return Picked(self._form, parts, meanings.is_trained(others, parts, where, is_mapped=True))

    def _recognised(self, where: Place, row: dict[str, Any], notes: Notes) -> Picked:
        meanings.refuse_preferences(row, where)
        filled = tuple(key for key, value in row.items() if value is not None and value != "")
        found = _recognise(tuple(key for key, value in row.items() if value is not None))
        if found and not any(key in filled for key in found[1].values()):
            # Where rows of several forms share a table, each leaves the others' cells empty.
            found = _recognise(filled) or found
        if found:
            form, keys, unused = found
            if clash := next((key for key in unused if folded(key) in map(folded, keys.values())), None):
                raise UsageError(f"{where}: {clash!r} is there twice, in different spellings. Remove one.")
            if form == "text" and (label := next((key for key in filled if folded(key) in _ANSWERS), None)):
                alone = inert(shlex.quote(f"data.columns.text={keys['text']}"))
                raise UsageError(
                    f"{where}: this row has a text and {label!r}. Is the model to answer the one with the other? "
                    f"Then {self._suggestion(row)} To train the text alone, pass --set {alone}."
                )
            parts = {part: row[key] for part, key in keys.items()}
            others = {key: row[key] for key in unused}
            is_trained = meanings.is_trained(others, parts, where, is_mapped=False)
            for key in unused:
                notes.add("These columns are not trained on: {}.", key)
            return Picked(form, parts, is_trained)
        if found := _recognise(tuple(row)):
            empty = next(key for part, key in found[1].items() if row[key] is None and part in FORMS[found[0]][0])
            raise UsageError(f"{where}: {inert(empty)} is empty (null). Fill it, or remove the row.")
        has = listing((repr(key[:40]) for key in row), 12) or "no columns"
        remedy = f"To say what is trained, {self._suggestion(row)}" if filled else "Fill the row, or remove it."
        header = " If those are no names, add a header line." * any(len(key) > 40 or "?" in key for key in row)
        raise UsageError(f"{where}: this row is of no known form: it has {has}.{header} {remedy}")

    def _mapped(self, where: Place, row: dict[str, Any], part: str, value: str) -> Any:
        is_text = _fields(value) or _may_be_literal(part, value)
        if not is_text or folded(value) in map(folded, row):
            return self._look_up(where, row, value)

        def fill(field: re.Match[str]) -> str:
            return as_text(self._look_up(where, row, field[1]), where, field[1]) if field[1] else field[0][0]

        return _FIELD.sub(fill, value)

    def _look_up(self, where: Place, row: Any, path: str) -> Any:
        keys = [str(key) for key in (row if isinstance(row, dict) else range(len(row) * isinstance(row, list)))]
        for name, rest in ((path, ""), path.partition(".")[::2]):
            if key := name if name in keys else next((key for key in keys if folded(key) == folded(name)), None):
                value = row[key if isinstance(row, dict) else int(key)]
                return self._look_up(where, value if isinstance(value, dict | list) else {}, rest) if rest else value
        raise UsageError(f"{where}: data.columns names {path!r}, which this row lacks. {inert(suggest(path, keys))}")

    def _suggestion(self, row: dict[str, Any]) -> str:
        guess = _guess(row)
        table = ", ".join(f"{part} = {json.dumps(key, ensure_ascii=False)}" for part, key in guess.items())
        flags = " ".join("--set " + shlex.quote(f"data.columns.{part}={key}") for part, key in guess.items())
        return inert(f"pass {flags} (in a plan, data.columns = {{ {table} }}).")


def _may_be_literal(part: str, value: str) -> bool:
    """Any other part would be the same in every row, and so is more likely a misspelt name."""
    return part == "system" and " " in value


def _fields(value: str) -> list[str]:
    return [name for name in _FIELD.findall(value) if name]


@lru_cache(maxsize=256)
def _recognise(keys: tuple[str, ...]) -> tuple[str, dict[str, str], list[str]] | None:
    """The form, the key of each of its parts, and the other keys."""
    by_name = {folded(key): key for key in reversed(keys)}
    for form, (needs, may) in FORMS.items():
        names = {
            part: [name for name in (part, *_OTHER_NAMES.get(part, ())) if name in by_name] for part in needs + may
        }
        if all(names[part] for part in needs):
            found = {part: by_name[each[0]] for part, each in names.items() if each}
            return form, found, [key for key in keys if key not in found.values()]
    return None


def _guess(row: dict[str, Any]) -> dict[str, str]:
    if chats := [key for key, value in row.items() if isinstance(value, list) and value and isinstance(value[0], dict)]:
        return {"messages": chats[0]}
    by_name = {folded(key): key for key in row}
    texts = [key for key, value in row.items() if isinstance(value, str) and not re.search(r"(^|_)id$", folded(key))]
    answer = next((by_name[name] for name in _ANSWERS if name in by_name), None)
    question = next((by_name[name] for name in _QUESTIONS if name in by_name), None)
    question = question or next((key for key in texts if key != answer), answer) or next(iter(row))
    answer = answer or next((key for key in reversed(texts) if key != question), question)
    return {"text": question} if question == answer else {"prompt": question, "completion": answer}
