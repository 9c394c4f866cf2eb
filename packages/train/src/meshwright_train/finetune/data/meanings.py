"""Columns beside those that are trained, which change what a row means."""

import re
from collections.abc import Mapping
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data import masks
from meshwright_train.finetune.data.records import folded

_VERDICTS = ("label", "kto_tag", "desirable", "is_desirable")
_PREFERENCE = re.compile(
    r"(chosen|rejected)(_(response|messages|completion|output|answer|input_ids))?|(non_)?preferred_output"
)
_MEDIA = re.compile(r"(image|video|audio)s?(_(url|path|file)s?)?|pixel_values")
_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)\w*\|?>")
# Under a mapping these may as well be facts about the row, such as a parcel's weight.
_EVERYDAY = ("weight", "loss", "training", "learn", "masked")


def is_filled(value: Any) -> bool:
    return value is not None and value not in ("", [], {}, "[]")


def refuse_media(holder: Mapping[str, Any], where: object) -> None:
    """Stop at pictures, films and sounds, since the model would be trained without them.

    Args:
        holder: A row or a message.
        where: Its place.
    """
    if key := next((key for key, value in holder.items() if _MEDIA.fullmatch(folded(key)) and is_filled(value)), None):
        raise UsageError(
            f"{where}: it has {key!r}, and only text is trained, so the model would not see that. "
            "Remove such rows, or the key if the text stands without it."
        )


def refuse_preferences(row: Mapping[str, Any], where: object) -> None:
    """Stop at a good and a bad answer, since nothing says that one of them alone is to be imitated.

    Args:
        row: A row for which no columns are set.
        where: Its place.
    """
    if keys := [key for key, value in row.items() if _PREFERENCE.fullmatch(folded(key)) and is_filled(value)]:
        raise UsageError(
            f"{where}: this row is a preference pair ({' and '.join(map(repr, keys))}), and preferences cannot be "
            "trained. To imitate the better answer, name it in data.columns, as in "
            '{ prompt = "prompt", completion = "chosen" }.'
        )


def is_trained(others: Mapping[str, Any], parts: Mapping[str, Any], where: object, *, is_mapped: bool) -> bool:
    """Whether a row is to be trained. One whose other columns cannot be honoured is refused.

    Args:
        others: The columns that are no part of its form.
        parts: Those that are.
        where: Its place.
        is_mapped: Whether the plan chose the parts, so that only a column with one meaning counts.
    """
    if not others:
        return True
    if not is_mapped or (any(_MEDIA.fullmatch(folded(key)) for key in others) and _PLACEHOLDER.search(str(parts))):
        refuse_media(others, where)
    for key, value in others.items():
        is_verdict = folded(key) in _VERDICTS and not parts.keys() & {"text", "input_ids"}
        if is_verdict and masks.as_flag(value) is False and (not is_mapped or str(value).lower() == "false"):
            raise UsageError(
                f"{where}: {key!r} marks this answer as a bad one, and training would teach the model to give it. "
                "Remove such rows, or the column if it means something else."
            )
    ignored = (*_VERDICTS, "mask", *_EVERYDAY) if is_mapped else _VERDICTS
    flags = masks.flags_of({key: value for key, value in others.items() if folded(key) not in ignored}, where)
    return all(flags.values())
