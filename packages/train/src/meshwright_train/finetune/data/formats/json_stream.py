"""JSON and JSON Lines, as a stream: an example on each line, one list of them, or one after another in any layout."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

from meshwright import UsageError
from meshwright_train.finetune.data import limits
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.messages import is_message
from meshwright_train.finetune.data.records import Example, Notes, Place

# Concatenated files have a byte-order mark in the middle. A comma between examples, or after the last, hides nothing.
_SEPARATORS = re.compile(r"[\s,\ufeff\x1a]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# A value that is cut off by the end of a block fails within this many characters of it, unless it is a string.
_MAX_LITERAL_LENGTH = 32
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "instances", "samples", "train", "dataset")


class Number(float):
    """A float that remembers how it was written, in case it is trained as text."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        key_counts = Counter(key for key, _ in pairs)
        repeated_key, _ = key_counts.most_common(1)[0]
        raise KeyError(repeated_key)
    return mapping


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_dict_without_duplicates, parse_float=Number, parse_constant=lambda _: None
)


def _decode(text: str, start: int, where: object) -> tuple[Any, int]:
    """The value that begins there, and its end. Raises JSONDecodeError for bad syntax, and UsageError for the rest."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        if text.count("[", start, end) + text.count("{", start, end) > limits.MAX_DEPTH:
            limits.check_depth(value, where)
        if _SURROGATE_ESCAPE.search(text, start, end):
            json.dumps(value, ensure_ascii=False).encode()  # This fails on a surrogate without its pair.
    except (json.JSONDecodeError, UsageError):
        raise
    except KeyError as error:
        raise UsageError(f"{where}: the key {error} is given twice. Remove one.") from None
    except UnicodeEncodeError:
        raise UsageError(f"{where}: a \\u escape is half of a character. Mend or remove it.") from None
    except RecursionError:
        raise limits.too_deep_error(where) from None
    except ValueError:
        raise UsageError(f"{where}: a number has thousands of digits. Put it in quotes.") from None
    return value, end


def parse_cell(value: Any, where: object, name: str) -> Any:
    """Parse a string as JSON, since a table can hold a list or an object only so. Any other value stays as it is.

    Args:
        value: A column's value.
        where: Its place, for errors.
        name: What an error calls it.

    >>> parse_cell("[1, 2]", "line 1", "input_ids")
    [1, 2]
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    try:
        parsed, end = _decode(text, 0, where)
    except json.JSONDecodeError:
        end = -1
    if end != len(text):
        raise UsageError(f"{where}: {name} should be JSON, and {text[:40]!r} is not. Write it with json.dumps.")
    return parsed


def read(file: DataFile, notes: Notes) -> Iterator[Example]:
    """Read the examples of a JSON or JSON Lines file.

    Args:
        file: The file.
        notes: Told of the keys that are skipped beside a list of examples.
    """
    scanner = _Scanner(file)
    is_first = True
    while character := scanner.skip_separators():
        if character == "[" and not scanner.is_at_chat():
            yield from _read_list(scanner)
        else:
            example = scanner.read_value()
            if is_first and not scanner.skip_separators():
                yield from _unwrap(example, notes)
            else:
                yield example
        is_first = False


def _read_list(scanner: "_Scanner") -> Iterator[Example]:
    """An example's place is its line if it has one to itself, and else its number in the list."""
    opening = scanner.where
    previous_line = 0
    scanner.skip_bracket()
    for number in itertools.count(1):
        character = scanner.skip_separators()
        if character == "]":
            scanner.skip_bracket()
            return
        if not character:
            raise UsageError(
                f"{scanner.where}: the list from line {opening.number} has no ]. The file may be cut short."
            )
        example = scanner.read_value()
        shares_line = example.where.number in (previous_line, opening.number)
        previous_line = example.where.number
        yield Example(Place(opening.file, "row", number), example.value) if shares_line else example


def _unwrap(only_value: Example, notes: Notes) -> list[Example]:
    """A file of one object, such as {"version": 1, "data": [...]}, has its examples in its only list of objects."""
    fields = only_value.value if isinstance(only_value.value, dict) else {}
    keys = [key for key, value in fields.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(keys) != 1:
        return [only_value]
    items = fields[keys[0]]
    if is_message(items[0]) or keys[0].lower() not in _WRAPPER_KEYS:
        return [only_value]
    for key in fields.keys() - keys:
        notes.add("These keys beside the list of rows are not read: {}.", key)
    return [Example(Place(only_value.where.file, "row", number), item) for number, item in enumerate(items, 1)]


class _Scanner:
    """Reads a file's JSON values one at a time. Its buffer holds the text from the current value on."""

    def __init__(self, file: DataFile) -> None:
        self._name = file.name
        self._blocks = file.blocks()
        self._buffer = ""
        self._position = 0
        self._line = 1

    @property
    def where(self) -> Place:
        return Place(self._name, "line", self._line)

    def skip_separators(self) -> str:
        """Go to the next value, and give its first character. That is empty at the end of the file."""
        while True:
            self._advance_to(self._after_separators(self._position))
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def skip_bracket(self) -> None:
        self._position += 1

    def read_value(self) -> Example:
        where = self.where
        value, end = self._peek()
        self._advance_to(end)
        return Example(where, value)

    def is_at_chat(self) -> bool:
        """Whether the list that begins here is one chat's messages, and not a list of examples."""
        first_item = self._after_separators(self._position + 1)
        while first_item == len(self._buffer) and self._read_more():
            first_item = self._after_separators(self._position + 1)
        if self._buffer[first_item : first_item + 1] != "{":
            return False
        value, _ = self._peek(first_item - self._position)
        return is_message(value)

    def _after_separators(self, start: int) -> int:
        separators = _SEPARATORS.match(self._buffer, start)
        return separators.end() if separators else start

    def _advance_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _peek(self, offset: int = 0) -> tuple[Any, int]:
        """The value that begins so far after the position, and its end."""
        while True:
            try:
                value, end = _decode(self._buffer, self._position + offset, self.where)
            except json.JSONDecodeError as error:
                is_near_end = len(self._buffer) - error.pos < _MAX_LITERAL_LENGTH
                may_be_cut_off = error.msg.startswith("Unterminated") or is_near_end
                failure = self._syntax_error(error)
                if not (may_be_cut_off and self._read_more()):
                    raise failure from None
                continue
            if end - self._position > limits.MAX_CHARACTERS:
                raise limits.too_long_error(self.where)
            return value, end

    def _read_more(self) -> bool:
        """At least double what is unread, so that a long example is not parsed over and over. False at the end."""
        unread_length = len(self._buffer) - self._position
        if unread_length > limits.MAX_CHARACTERS:
            raise limits.too_long_error(self.where)
        blocks = []
        added_length = 0
        while added_length <= unread_length:
            block = next(self._blocks, "")
            if not block:
                break
            blocks.append(block)
            added_length += len(block)
        if not blocks:
            return False
        self._buffer = "".join([self._buffer[self._position :], *blocks])
        self._position = 0
        return True

    def _syntax_error(self, error: json.JSONDecodeError) -> UsageError:
        line = self._line + self._buffer.count("\n", self._position, error.pos)
        near = self._buffer[max(self._position, error.pos - 20) : error.pos + 20]
        start = f", in the row from line {self._line}" if line != self._line else ""
        return UsageError(
            f"{self._name}, line {line}: this is not JSON ({error.msg.removesuffix(' at')} near {near!r}{start}). "
            "Write one whole object on each line, or one list of objects."
        )
