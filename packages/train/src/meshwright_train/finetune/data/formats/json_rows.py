"""JSON in a stream: a row on each line, one list of rows, or rows that follow one another in any layout."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

from meshwright import UsageError
from meshwright_train.finetune.data import limits
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.messages import is_message
from meshwright_train.finetune.data.records import Notes, Place, Row

# Files that were joined have a byte-order mark in the middle. A comma between rows, or after the last, hides nothing.
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# A value that is cut off by the end of a block fails within this many characters of it, unless it is a string.
_LONGEST_WORD = 32
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "samples", "train", "dataset")


class Number(float):
    """It remembers how it was written, in case it is trained as text."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number, parse_constant=lambda _: None)


def decode(text: str, start: int, where: object) -> tuple[Any, int]:
    """The value that begins there, and its end. Raises JSONDecodeError for bad syntax, and UsageError for the rest."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        if text.count("[", start, end) + text.count("{", start, end) > limits.DEPTH:
            limits.check_depth(value, where)
        if _SURROGATE.search(text, start, end):
            json.dumps(value, ensure_ascii=False).encode()
    except (json.JSONDecodeError, UsageError):
        raise
    except KeyError as error:
        raise UsageError(f"{where}: the key {error} is given twice. Remove one.") from None
    except UnicodeEncodeError:
        raise UsageError(f"{where}: a \\u escape is half of a character. Mend or remove it.") from None
    except RecursionError:
        raise limits.too_deep(where) from None
    except ValueError:
        raise UsageError(f"{where}: a number has thousands of digits. Put it in quotes.") from None
    return value, end


def read(file: DataFile, notes: Notes) -> Iterator[Row]:
    stream = _Stream(file)
    is_first = True
    while start := stream.skip():
        if start == "[" and not stream.opens_chat():
            yield from _items(stream)
        else:
            row = stream.take()
            yield from _unwrapped(row, notes) if is_first and not stream.skip() else [row]
        is_first = False


def _items(stream: "_Stream") -> Iterator[Row]:
    opened = stream.where
    before = 0
    stream.at += 1
    for number in range(1, 2**63):
        if (start := stream.skip()) == "]":
            stream.at += 1
            return
        if not start:
            raise UsageError(f"{stream.where}: the list from line {opened.number} has no ]. The file may be cut short.")
        row = stream.take()
        shares_line = row.where.number in (before, opened.number)
        before = row.where.number
        yield Row(Place(opened.file, "row", number), row.value) if shares_line else row


def _unwrapped(row: Row, notes: Notes) -> list[Row]:
    """A file that is one object, such as {"version": 1, "data": [...]}, has its rows in its only list of objects."""
    values = row.value if isinstance(row.value, dict) else {}
    lists = [key for key, value in values.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) != 1 or is_message(values[lists[0]][0]) or lists[0].lower() not in _WRAPPERS:
        return [row]
    for key in values.keys() - lists:
        notes.add("These keys beside the list of rows are not read: {}.", key)
    return [Row(Place(row.where.file, "row", number), item) for number, item in enumerate(values[lists[0]], 1)]


class _Stream:
    """The text from the current row on."""

    def __init__(self, file: DataFile) -> None:
        self._name = file.name
        self._blocks = file.blocks()
        self._text = ""
        self.at = 0
        self._line = 1

    @property
    def where(self) -> Place:
        return Place(self._name, "line", self._line)

    def skip(self) -> str:
        """Go to the next value, and give its first character. Empty at the end."""
        while True:
            self._go_to(self._after_gap(self.at))
            if self.at < len(self._text) or not self._extend():
                return self._text[self.at : self.at + 1]

    def take(self) -> Row:
        where = self.where
        value, end = self._peek()
        self._go_to(end)
        return Row(where, value)

    def opens_chat(self) -> bool:
        """Whether the list that begins here is one chat's messages."""
        while (first := self._after_gap(self.at + 1)) == len(self._text) and self._extend():
            pass
        return self._text[first : first + 1] == "{" and is_message(self._peek(first - self.at)[0])

    def _after_gap(self, start: int) -> int:
        gap = _BETWEEN.match(self._text, start)
        return gap.end() if gap else start

    def _go_to(self, at: int) -> None:
        self._line += self._text.count("\n", self.at, at)
        self.at = at

    def _peek(self, ahead: int = 0) -> tuple[Any, int]:
        while True:
            try:
                value, end = decode(self._text, self.at + ahead, self.where)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_WORD
                failure = self._syntax_error(error)
                if not (is_cut and self._extend()):
                    raise failure from None
                continue
            if end - self.at > limits.CHARACTERS:
                raise limits.too_long(self.where)
            return value, end

    def _extend(self) -> bool:
        """At least double what is left, so that a long row is not parsed over and over. False at the end."""
        if (left := len(self._text) - self.at) > limits.CHARACTERS:
            raise limits.too_long(self.where)
        more = []
        added = 0
        while added <= left and (block := next(self._blocks, "")):
            more.append(block)
            added += len(block)
        if added:
            self._text = "".join([self._text[self.at :], *more])
            self.at = 0
        return bool(added)

    def _syntax_error(self, error: json.JSONDecodeError) -> UsageError:
        line = self._line + self._text.count("\n", self.at, error.pos)
        near = self._text[max(self.at, error.pos - 20) : error.pos + 20]
        row = f", in the row from line {self._line}" * (line != self._line)
        return UsageError(
            f"{self._name}, line {line}: this is not JSON ({error.msg.removesuffix(' at')} near {near!r}{row}). "
            "Write one whole object on each line, or one list of objects."
        )
