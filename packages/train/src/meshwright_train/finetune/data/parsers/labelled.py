"""The row formats with a label: answers that are marked good or bad, and texts with a class."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from meshwright import UsageError
from meshwright_train.finetune.data import loss_flags
from meshwright_train.finetune.data.columns import as_text
from meshwright_train.finetune.data.extra_columns import LABEL_COLUMNS
from meshwright_train.finetune.data.parsers import sft
from meshwright_train.finetune.data.records import ANSWER_LABELS, Answers, Chat, LabelledText, Notes, Place
from meshwright_train.finetune.data.row_formats import ExampleKind

# A column of names comes before one of their numbers.
_CLASS_COLUMNS = ("label_text", "label_name", "label", "labels", "category", "class", "intent", "sentiment", "target")
_MAX_LABEL_LENGTH = 200


class _LabelledAnswer(sft.BuiltIn):
    example: ClassVar[ExampleKind] = "labelled_answer"
    optional: ClassVar[tuple[str, ...]] = sft.CHAT_COLUMNS
    spellings = sft.SPELLINGS | {"label": LABEL_COLUMNS}

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterator[Answers]:
        is_good = loss_flags.parse_bool(columns["label"])
        if is_good is None:
            raise UsageError(
                f"{where}: label should be true for a good answer and false for a bad one, not "
                f'{ascii(columns["label"])[:40]}. Mend it, or to imitate every answer set objective.name = "sft".'
            )
        yield Answers(where, (self.parse_answer(where, columns, notes),), ANSWER_LABELS[is_good])

    def parse_answer(self, where: Place, columns: dict[str, Any], notes: Notes) -> Chat:
        """The prompt and the answer that the label is about."""
        raise NotImplementedError


class LabelledCompletion(_LabelledAnswer):
    """TRL's unpaired form."""

    required = ("prompt", "completion", "label")

    def parse_answer(self, where: Place, columns: dict[str, Any], notes: Notes) -> Chat:
        return sft.parse_completion(where, columns, notes)


class LabelledChat(_LabelledAnswer):
    """The label is about what follows the user's last message."""

    required = ("messages", "label")

    def parse_answer(self, where: Place, columns: dict[str, Any], notes: Notes) -> Chat:
        return _last_answer(sft.parse_chat(where, columns, notes))


class LabelledAlpaca(_LabelledAnswer):
    """The label is about the output, and not about the history."""

    required = ("instruction", "output", "label")
    optional = sft.Alpaca.optional

    def parse_answer(self, where: Place, columns: dict[str, Any], notes: Notes) -> Chat:
        return _last_answer(sft.parse_alpaca(where, columns, notes))


class ClassifiedText(sft.BuiltIn):
    """A text and its class, which is a name or a whole number."""

    example: ClassVar[ExampleKind] = "labelled_text"
    required = ("text", "label")
    spellings = sft.SPELLINGS | {"text": ("text", "sentence"), "label": _CLASS_COLUMNS}

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterator[LabelledText]:
        yield LabelledText(where, as_text(columns["text"], where, "text"), _class_name(columns["label"], where))


def _last_answer(chat: Chat) -> Chat:
    user_indices = [index for index, message in enumerate(chat.messages) if message["role"] == "user"]
    start = max(user_indices, default=0)
    return replace(chat, trained_indices=[index for index in chat.trained_indices if index >= start])


def _class_name(value: Any, where: Place) -> str:
    if isinstance(value, list):
        raise UsageError(f"{where}: label is a list, and a classifier gives each text one class. Keep one.")
    name = as_text(value, where, "label").strip()
    if not name or len(name) > _MAX_LABEL_LENGTH or name.lower() == "nan":
        raise UsageError(f"{where}: label should be a class's name or number. Mend the row, or set data.columns.")

    whole, dot, fraction = name.partition(".")
    if not (dot and whole.lstrip("-").isdecimal() and fraction.isdecimal()):
        return name
    if int(fraction):
        raise UsageError(f"{where}: the label {name} is a measurement, and no class. Round it, or give it a name.")
    return whole  # pandas writes 1.0 for 1, in a column that once had a gap.
