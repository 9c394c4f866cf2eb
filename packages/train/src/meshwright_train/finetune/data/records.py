"""What is read from a file, before it is tokenized."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from meshwright.arrays import Array

_EXAMPLES = 5

Message = dict[str, Any]


class Place(NamedTuple):
    """`unit` is "line", "row" or "token", or empty for a whole file."""

    file: str
    unit: str = ""
    number: int = 0

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}" if self.unit else self.file


class Row(NamedTuple):
    """A row of a table or of JSON, whose form is still to be recognised."""

    where: Place
    value: Any


@dataclass(frozen=True)
class Text:
    """Text that is trained from character `start` on. `whole` text is split over rows, never cut.

    A long text comes in parts. Each has what stands `before` and `after` it, so that its tokens are those of the whole.
    """

    where: Place
    text: str
    start: int = 0
    whole: bool = True
    before: str = ""
    after: str = ""


@dataclass(frozen=True)
class Chat:
    """A conversation, and the indices of the assistant turns to train.

    `plain` is the row as text, if it can be one. `variables` are given to the template.
    """

    where: Place
    messages: list[Message]
    trained: list[int]
    tools: list[Any] | None = None
    plain: Text | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    #: Whether it is a prompt and a completion, which may have been through the template already.
    is_completion: bool = False


class WrittenObject(dict[str, Any]):
    """An object that a row gave as JSON text."""

    as_written: str


@dataclass(frozen=True)
class Tokens:
    """The ids of one or more documents. Without `trained` they all are, and are split over rows."""

    where: Place
    ids: Array
    trained: Array | None = None
    #: Where the second and later documents begin.
    starts: tuple[int, ...] = ()


@dataclass(frozen=True)
class TokenStream:
    """A part of a shard, in which each EOS ends a document."""

    where: Place
    ids: Array
    is_last: bool


Record = Text | Chat | Tokens | TokenStream


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """Names are the same whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\n\xa0\ufeff\u200b").casefold())


def inert(text: str) -> str:
    """Control characters in the data, or in its names, must not drive the terminal."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1] for letter in text)


@dataclass
class Notes:
    """What was passed over: sentences with a {} for their examples. They are kept with the tokens."""

    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, sentence: str, example: object = "") -> None:
        known = self.examples.setdefault(sentence, [])
        if len(known) <= _EXAMPLES and str(example) not in known:
            known.append(str(example))

    def update(self, other: "Notes") -> None:
        for sentence, examples in other.examples.items():
            for example in examples:
                self.add(sentence, example)

    def sentences(self) -> list[str]:
        return [
            sentence.replace("{}", "; ".join(examples[:_EXAMPLES]) + "; and more" * (len(examples) > _EXAMPLES), 1)
            for sentence, examples in self.examples.items()
        ]
