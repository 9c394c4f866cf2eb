"""Examples as files hold them, and the records that they are parsed into before they are tokenized."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from meshwright.arrays import Array

_MAX_CASES_SHOWN = 5

#: A chat's message, with at least a role and a content once it is normalized.
Message = dict[str, Any]
#: Stands for an image in a message's content. Unicode keeps this code point for programs' own use.
IMAGE_MARK = "\ufdd0"


class Place(NamedTuple):
    """A location in a data file, for errors and warnings.

    Attributes:
        file: The file's name.
        unit: "line", "row" or "token", or empty for the whole file.
        number: Which of those, counted from 1.
    """

    file: str
    unit: str = ""
    number: int = 0

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}" if self.unit else self.file


class Example(NamedTuple):
    """An example as a table or a JSON file holds it, whose row format is still to be recognised."""

    where: Place
    value: Any


@dataclass(frozen=True)
class Text:
    """A record of plain text. A long one comes in chunks, whose margins give each the tokens of the whole text.

    Attributes:
        where: Its place.
        text: The text. If it is empty, the example has nothing to train.
        prompt_length: How many of its first characters are a prompt, which the loss mask leaves out.
        is_splittable: Whether it is split over several sequences if it is too long for one, and never truncated.
        margin_before: The end of the previous chunk.
        margin_after: The start of the next chunk. It is empty in the last one.
    """

    where: Place
    text: str
    prompt_length: int = 0
    is_splittable: bool = True
    margin_before: str = ""
    margin_after: str = ""

    @property
    def prompt(self) -> str:
        return self.text[: self.prompt_length]

    @property
    def completion(self) -> str:
        return self.text[self.prompt_length :]


@dataclass(frozen=True)
class Chat:
    """A record of a conversation.

    Attributes:
        where: Its place.
        messages: Its normalized messages.
        trained_indices: The loss mask, as the indices of the assistant's messages that are trained.
        tools: The tools that the assistant may call.
        plain_text: The same example as plain text, if it can be one.
        variables: Given to the chat template.
        is_completion: Whether it is a prompt and a completion, which may have been through the template already.
        images: For each `IMAGE_MARK` in the messages, the image's file or that file's content.
    """

    where: Place
    messages: list[Message]
    trained_indices: list[int]
    tools: list[Any] | None = None
    plain_text: Text | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    is_completion: bool = False
    images: tuple[Path | bytes, ...] = ()

    def images_before(self, index: int) -> int:
        """How many images the messages before an index have."""
        return sum(message["content"].count(IMAGE_MARK) for message in self.messages[:index]) if self.images else 0


class WrittenObject(dict[str, Any]):
    """An object that an example gave as JSON text. `as_written` is that text."""

    as_written: str


@dataclass(frozen=True)
class Tokens:
    """A record of one or more pre-tokenized documents.

    Attributes:
        where: Its place.
        ids: The token ids.
        loss_mask: Which tokens are trained. Without one they all are, and a long document is split over sequences.
        starts: Where the second and later documents begin.
    """

    where: Place
    ids: Array
    loss_mask: Array | None = None
    starts: tuple[int, ...] = ()


@dataclass(frozen=True)
class TokenStream:
    """A chunk of a shard of token ids, in which each EOS ends a document."""

    where: Place
    ids: Array
    is_last: bool


@dataclass(frozen=True)
class Answers:
    """A record of answers to one prompt: a pair's chosen and rejected one, or a single one with a label.

    Attributes:
        where: Its place.
        answers: Each answer, with the prompt before it.
        label: One of `ANSWER_LABELS`, for a single answer.
    """

    where: Place
    answers: tuple[Text | Chat, ...]
    label: str | None = None


@dataclass(frozen=True)
class LabelledText:
    """A record of a text to classify, with the name of its class."""

    where: Place
    text: str
    label: str


#: The labels of a bad answer and of a good one.
ANSWER_LABELS = ("bad", "good")
#: A parsed example, or a chunk of a long one.
Record = Text | Chat | Tokens | TokenStream | Answers | LabelledText


class PromptRow(NamedTuple):
    """A record that is to be answered, with all the columns of its row, and whether those give it as messages."""

    record: Record
    columns: dict[str, Any]
    has_messages: bool


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Normalize a column's or a key's name, so that case and spacing do not matter.

    Args:
        name: The name as a file spells it.

    >>> normalize_name(" System-Prompt")
    'system_prompt'
    """
    return re.sub(r"[\s_-]+", "_", name.strip(" \t\n\xa0\ufeff\u200b").casefold())


def escape_controls(text: str) -> str:
    """Escape control characters, so that data which a message quotes cannot drive the terminal.

    Args:
        text: Some of the data, or a name from it.
    """
    return "".join(letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1] for letter in text)


@dataclass
class Notes:
    """Warnings about what was skipped in the data. They are cached with the tokens.

    Attributes:
        cases: Each warning's sentence, and the first few cases that go in the place of its `{}`.
    """

    cases: dict[str, list[str]] = field(default_factory=dict)

    def add(self, sentence: str, case: object = "") -> None:
        """Note a case. One more is stored than is shown, to tell that there are more.

        Args:
            sentence: The warning, with a `{}` for its cases.
            case: What it applies to, such as a place or a column's name.
        """
        known_cases = self.cases.setdefault(sentence, [])
        if len(known_cases) <= _MAX_CASES_SHOWN and str(case) not in known_cases:
            known_cases.append(str(case))

    def update(self, other: "Notes") -> None:
        for sentence, cases in other.cases.items():
            for case in cases:
                self.add(sentence, case)

    def sentences(self) -> list[str]:
        """The warnings, with their cases filled in."""
        sentences = []
        for sentence, cases in self.cases.items():
            shown = "; ".join(cases[:_MAX_CASES_SHOWN])
            if len(cases) > _MAX_CASES_SHOWN:
                shown += "; and more"
            sentences.append(sentence.replace("{}", shown, 1))
        return sentences


def kind_of(value: Any) -> str:
    """What an error calls a value's type. The readers have subclasses of their own, which users do not know."""
    return next(
        (kind.__name__ for kind in (dict, list, bytes, bool, int, float) if isinstance(value, kind)),
        type(value).__name__,
    )
