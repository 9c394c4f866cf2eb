"""Extra columns, outside an example's row format, that change its meaning: media, preferences, labels and flags."""

import re
from collections.abc import Mapping
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data import loss_flags
from meshwright_train.finetune.data.records import normalize_name
from meshwright_train.finetune.data.row_formats import suited_objectives

#: These say whether an answer is a good one, as in KTO's data.
LABEL_COLUMNS = ("label", "kto_tag", "desirable", "is_desirable")
_PREFERENCE_COLUMN = re.compile(
    r"(chosen|rejected)(_(response|messages|completion|output|answer|input_ids))?|(non_)?preferred_output"
)
_MEDIA_COLUMN = re.compile(r"(image|video|audio)s?(_(url|path|file)s?)?|pixel_values")
_MEDIA_PLACEHOLDER = re.compile(r"""<\|?(image|video|audio)\w*\|?>|["']type["']: ?["']image["']""")
_IMAGES_IN_CHATS = "Images are trained with sft, from one column of a chat or of a prompt and a completion"
# Under `data.columns` these may as well be facts about the example, such as a parcel's weight.
_AMBIGUOUS_FLAGS = ("mask", "weight", "loss", "training", "learn", "masked")


def refuse_media(fields: Mapping[str, Any], where: object, remedy: str = _IMAGES_IN_CHATS) -> None:
    """Refuse images, video and audio that would not be read, since the model would be trained without them.

    Args:
        fields: An example's extra columns, a message, or a part of its content.
        where: Its place.
        remedy: How an image is given instead.
    """
    if keys := media_keys(fields):
        advice = f"{remedy}. Otherwise remove" if normalize_name(keys[0]).startswith("image") else "Remove"
        raise UsageError(
            f"{where}: it has {keys[0]!r}, which is not read, so the model would not see that. "
            f"{advice} such rows, or the key if the text stands without it."
        )


def media_keys(fields: Mapping[str, Any]) -> list[str]:
    """The keys that hold images, video or audio.

    Args:
        fields: Some of an example's columns.
    """
    return _filled_keys(fields, _MEDIA_COLUMN)


def has_placeholder(columns: Mapping[str, Any]) -> bool:
    """Whether an example's text refers to media, as with `<image>` or a part of that type.

    Args:
        columns: Those of its row format.
    """
    return _MEDIA_PLACEHOLDER.search(str(columns)) is not None


def refuse_preferences(example: Mapping[str, Any], where: object) -> None:
    """Refuse a preference pair where another kind is wanted: nothing says that one answer alone is to be imitated.

    Args:
        example: An example for which `data.columns` is not set.
        where: Its place.
    """
    if keys := _filled_keys(example, _PREFERENCE_COLUMN):
        raise UsageError(
            f"{where}: this row is a preference pair ({' and '.join(map(repr, keys))}), which suits "
            f"{suited_objectives('preference')}. To imitate the better answer alone, name it in data.columns, as in "
            '{ prompt = "prompt", completion = "chosen" }.'
        )


def is_trained(extra: Mapping[str, Any], columns: Mapping[str, Any], where: object, *, is_mapped: bool) -> bool:
    """Whether an example's extra columns let it be trained.

    Args:
        extra: The columns outside its row format.
        columns: Those of its row format.
        where: Its place.
        is_mapped: Whether `data.columns` chose the columns, so that only an extra one with a single meaning counts.

    Raises:
        UsageError: An extra column cannot be honoured.
    """
    if not extra:
        return True
    if not is_mapped or _refers_to_media(extra, columns):
        refuse_media(extra, where)
    if columns.keys().isdisjoint(("text", "input_ids", "label", "chosen")):
        _refuse_bad_answer(extra, where, is_mapped=is_mapped)
    ignored = (*LABEL_COLUMNS, *_AMBIGUOUS_FLAGS) if is_mapped else LABEL_COLUMNS
    candidates = {key: value for key, value in extra.items() if normalize_name(key) not in ignored}
    return all(loss_flags.read(candidates, where).values())


def _filled_keys(fields: Mapping[str, Any], pattern: re.Pattern[str]) -> list[str]:
    return [key for key, value in fields.items() if pattern.fullmatch(normalize_name(key)) and _is_filled(value)]


def _is_filled(value: Any) -> bool:
    return value is not None and value not in ("", [], {}, "[]")


def _refers_to_media(extra: Mapping[str, Any], columns: Mapping[str, Any]) -> bool:
    has_media = any(_MEDIA_COLUMN.fullmatch(normalize_name(key)) for key in extra)
    return has_media and has_placeholder(columns)


def _refuse_bad_answer(extra: Mapping[str, Any], where: object, *, is_mapped: bool) -> None:
    for key, value in extra.items():
        is_negative = normalize_name(key) in LABEL_COLUMNS and loss_flags.parse_bool(value) is False
        if is_negative and (not is_mapped or str(value).lower() == "false"):
            raise UsageError(
                f"{where}: {key!r} marks this answer as a bad one, and training would teach the model to give it. "
                f"Such rows suit {suited_objectives('labelled_answer')}, with that column as their label. Otherwise "
                "remove them, or the column if it means something else."
            )
