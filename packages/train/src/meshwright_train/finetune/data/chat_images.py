"""Joins a chat's images to its messages. In a message's text, `IMAGE_MARK` then stands for each."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from meshwright import UsageError
from meshwright_layers.generation.images import locate_image
from meshwright_train.finetune.data.records import IMAGE_MARK, Message, Place

#: The key under which a normalized message has its `ImagePart`s, until `attach` takes them.
PARTS_KEY = "image parts"
#: LLaVA's placeholder.
PLACEHOLDER = "<image>"
# The line break that sets a placeholder off goes with it, since a template writes its own.
_PLACEHOLDER_AND_BREAK = re.compile(rf"\n{PLACEHOLDER}\Z|{PLACEHOLDER}\n?")


class ImagePart(NamedTuple):
    """An image part of a message's content.

    Attributes:
        image: What it holds. None if its image is in the example's column.
        position: Which of that column's images it is, if it says so.
    """

    image: Any = None
    position: int | None = None


def attach(where: Place, messages: list[Message], column: list[Any]) -> tuple[Path | bytes, ...]:
    """Give each image a mark in its message, and return the images in the order of their marks.

    Args:
        where: The chat's place.
        messages: Its normalized messages, which are changed in place.
        column: The images that the example has beside its messages.
    """
    parts: list[ImagePart] = [part for message in messages for part in message.pop(PARTS_KEY, ())]
    if not parts and not column:
        return ()
    if sum(message["content"].count(IMAGE_MARK) for message in messages) != len(parts):
        raise UsageError(f"{where}: its text has U+{ord(IMAGE_MARK):X}, which is no character. Remove it.")
    if not parts:
        parts = [ImagePart()] * _mark_placeholders(where, messages, len(column))
    if any(message["role"] == "assistant" and IMAGE_MARK in message["content"] for message in messages):
        raise UsageError(f"{where}: a reply has an image, and the model can give only text. Remove it.")
    folder = _folder_of(where)
    return tuple(locate_image(image, folder, where) for image in _fill_from_column(where, parts, column))


def _mark_placeholders(where: Place, messages: list[Message], image_count: int) -> int:
    """Returns how many there are. With none, the images go before the user's first words, as in TRL."""
    total = 0
    for message in messages:
        if message["role"] != "assistant":
            message["content"], count = _PLACEHOLDER_AND_BREAK.subn(IMAGE_MARK, message["content"])
            total += count
    if total:
        return total
    question = next((message for message in messages if message["role"] == "user"), None)
    if question is None:
        raise UsageError(f"{where}: it has images, and no message of the user's to put them in. Add one.")
    question["content"] = IMAGE_MARK * image_count + question["content"]
    return image_count


def _fill_from_column(where: Place, parts: list[ImagePart], column: list[Any]) -> list[Any]:
    placeholders = [part for part in parts if part.image is None]
    positions = [number if part.position is None else part.position for number, part in enumerate(placeholders)]
    if len(positions) != len(column) and set(positions) != set(range(len(column))):
        raise UsageError(
            f"{where}: its messages have {len(placeholders)} placeholder(s) for images, and its column of images has "
            f"{len(column)}. Give each image one placeholder. With data.columns, name that column as images."
        )
    if set(positions) != set(range(len(column))):  # Some files count anew in each message, or from 1.
        positions = list(range(len(column)))
    from_column = (column[position] for position in positions)
    return [next(from_column) if part.image is None else part.image for part in parts]


def _folder_of(where: Place) -> Path | None:
    """What an image's path is relative to: the data file's folder, or for a pipe the working one."""
    if "://" in where.file:
        return None
    return Path.cwd() if where.file.startswith(("/dev/fd/", "/dev/stdin", "/proc/")) else Path(where.file).parent
