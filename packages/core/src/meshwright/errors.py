"""Errors that users are meant to read, and helpers that word their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from textwrap import shorten

from meshwright.redaction import redacted

__all__ = ["MeshwrightError", "PluginError", "StoppedError", "UsageError", "listing", "suggest", "summary"]


class MeshwrightError(Exception):
    """Base class of Meshwright's errors: a failure whose message names the cause. The command exits with 1."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class UsageError(MeshwrightError, ValueError):
    """A mistake in the plan, the arguments or the input. The command exits with 2.

    Args:
        *args: The message, as for any exception.
        keys: For each line of the message, the plan's dotted key that it is about, or None. `Plan.load` then puts the
            file and the line of that key before it.
    """

    def __init__(self, *args: object, keys: Sequence[str | None] = ()) -> None:
        super().__init__(*args)
        self.keys = tuple(keys)


class PluginError(MeshwrightError):
    """A plugin that was asked for is broken, or clashes with another."""


class StoppedError(MeshwrightError):
    """A signal asked the work to stop, and it has stopped at a point from which it can resume."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence with the nearest known word, or else one that lists the known words.

    Args:
        word: What the user wrote.
        known: The words that would have been right.

    >>> suggest("lroa", ["lora", "quant"])
    'Did you mean lora?'
    """
    words = sorted(set(known))
    if nearest := get_close_matches(word.lower(), words, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {listing(words, 20)}." if words else "There is none to choose from."


def listing(names: Iterable[str], most: int = 5) -> str:
    """List the first few names for a message, and say how many more there are.

    Args:
        names: The names, in the order to show.
        most: How many to show.

    >>> listing("abcd", 2)
    'a, b and 2 more'
    """
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def summary(error: BaseException) -> str:
    """Summarize another library's exception in one line: its class, and its message without secrets.

    Args:
        error: The exception. A long message is cut.
    """
    text = shorten(redacted(str(error)), 300, placeholder=" ...")
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
