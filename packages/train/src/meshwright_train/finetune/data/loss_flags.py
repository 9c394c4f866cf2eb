"""Loss flags: the keys by which other trainers mask a message, a part of one or an example out of the loss."""

from collections.abc import Mapping
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data.records import normalize_name

# True or 1 says that it is trained.
_TRAIN_KEYS = (
    *("weight", "loss_weight", "sample_weight", "loss_scale", "loss", "has_loss", "compute_loss", "learn"),
    *("train", "training", "trainable", "is_trainable", "do_train", "train_on", "loss_mask", "step_loss_mask"),
)
# True or 1 says that it is not.
_IGNORE_KEYS = ("masked", "is_masked", "no_loss", "ignore_loss")
# Lists of character ranges, each with a flag.
_RANGE_KEYS = ("train_detail", "train_details", "training_detail", "training_details")
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def parse_bool(value: Any) -> bool | None:
    """Parse true, false, 1 or 0. Anything else gives None.

    Args:
        value: A JSON value, or the text of a table's cell.

    >>> [parse_bool(value) for value in ("TRUE", 0.0, 0.5)]
    [True, False, None]
    """
    if not isinstance(value, str | int | float):
        return None
    return _BOOLEANS.get(str(value).strip().lower())


def read(fields: Mapping[str, Any], where: object) -> dict[str, bool]:
    """Read the loss flags among some keys.

    Args:
        fields: A message, a part of its content, or some columns of an example.
        where: Its place, for errors.

    Returns:
        Each flag's normalized name, with True if it says to train.

    >>> read({"role": "assistant", "Weight": 1, "masked": True}, "line 1")
    {'weight': True, 'masked': False}
    """
    flags = {}
    for key, value in fields.items():
        name = normalize_name(key)
        if value is None or value in ("", []):
            continue
        if name in _RANGE_KEYS:
            flags[name] = _flag_from_ranges(name, value, fields, where)
        elif name in _TRAIN_KEYS or name in _IGNORE_KEYS:
            flag = parse_bool(value)
            if flag is None:
                raise UsageError(
                    f"{where}: {name} should be 0 or 1, false or true, since what is trained is not weighted. "
                    "Mend or remove it."
                )
            flags[name] = flag if name in _TRAIN_KEYS else not flag
        elif name == "label" and isinstance(value, bool):
            flags[name] = value
        elif name == "mask" and parse_bool(value) is not None:
            raise UsageError(f'{where}: trainers disagree on what "mask" means. Write "train": false or true for it.')
    return flags


def partly_trained_error(where: object, cause: str) -> UsageError:
    """The error for a message of which only a part is to be trained.

    Args:
        where: The message's place.
        cause: The flag that says so.
    """
    return UsageError(
        f"{where}: {cause} trains only a part of this message, and a reply is trained whole or not at all. "
        "Remove it, or give the row as input_ids and labels."
    )


def _flag_from_ranges(name: str, ranges: Any, message: Mapping[str, Any], where: object) -> bool:
    """The ranges include their ends, and what none of them covers is not trained."""
    try:
        trained_ranges = [(span["begin_offset"], span["end_offset"]) for span in ranges if parse_bool(span["train"])]
        covered_length = 0
        for begin, end in sorted(trained_ranges):
            if begin <= covered_length:
                covered_length = max(covered_length, end + 1)
    except (KeyError, TypeError):
        raise UsageError(f"{where}: {name} should be a list of begin_offset, end_offset and train.") from None
    if not trained_ranges:
        return False
    content = message.get("content")
    if not isinstance(content, str) or covered_length < len(content):
        raise partly_trained_error(where, name)
    return True
