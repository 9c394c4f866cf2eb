"""The keys by which trainers say that a message, a part of one or a row is not to be trained."""

from collections.abc import Mapping
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data.records import folded

#: True or 1 says that it is trained.
TRAINS = (
    *("weight", "loss_weight", "sample_weight", "loss_scale", "loss", "has_loss", "compute_loss", "learn"),
    *("train", "training", "trainable", "is_trainable", "do_train", "train_on", "loss_mask", "step_loss_mask"),
)
#: True or 1 says that it is not.
HIDES = ("masked", "is_masked", "no_loss", "ignore_loss")
# Lists of character ranges, each with a flag.
_DETAILS = ("train_detail", "train_details", "training_detail", "training_details")
_WORDS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def as_flag(value: Any) -> bool | None:
    """None unless it is true, false, 1 or 0, as a value or as a table's text."""
    return _WORDS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def flags_of(holder: Mapping[str, Any], where: object) -> dict[str, bool]:
    """Each key that says whether something is trained, and what it says.

    Args:
        holder: A message, a part of its content, or some columns of a row.
        where: Its place, for errors.
    """
    flags = {}
    for key, value in holder.items():
        name = folded(key)
        if value is None or value in ("", []):
            continue
        if name in _DETAILS:
            flags[name] = _of_ranges(name, value, holder, where)
        elif name in TRAINS or name in HIDES:
            if (flag := as_flag(value)) is None:
                raise UsageError(
                    f"{where}: {name} should be 0 or 1, false or true, since what is trained is not weighted. "
                    "Mend or remove it."
                )
            flags[name] = flag == (name in TRAINS)
        elif name == "label" and isinstance(value, bool):
            flags[name] = value
        elif name == "mask" and as_flag(value) is not None:
            raise UsageError(f'{where}: trainers disagree on what "mask" means. Write "train": false or true for it.')
    return flags


def partly_trained(where: object, what: str) -> UsageError:
    """The refusal of a message of which only some is to be trained.

    Args:
        where: The message's place.
        what: What says so.
    """
    return UsageError(
        f"{where}: {what} trains only a part of this message, and a reply is trained whole or not at all. "
        "Remove it, or give the row as input_ids and labels."
    )


def _of_ranges(name: str, ranges: Any, message: Mapping[str, Any], where: object) -> bool:
    """The ranges include their ends, and what none of them covers is not trained."""
    try:
        trained = sorted((each["begin_offset"], each["end_offset"]) for each in ranges if as_flag(each["train"]))
        reached = 0
        for begin, end in trained:
            reached = max(reached, end + 1) if begin <= reached else reached
    except (KeyError, TypeError):
        raise UsageError(f"{where}: {name} should be a list of begin_offset, end_offset and train.") from None
    content = message.get("content")
    if trained and not (isinstance(content, str) and reached >= len(content)):
        raise partly_trained(where, name)
    return bool(trained)
