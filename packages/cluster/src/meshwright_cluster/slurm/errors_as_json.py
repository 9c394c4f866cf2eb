"""Carries a job's error to the command that follows it, as JSON."""

import builtins
from contextlib import suppress
from typing import Any

from meshwright import MeshwrightError, UsageError
from meshwright.errors import StoppedError
from meshwright_cluster.errors import PreemptionError

# The types that arrive as what they were, beside Python's own. The most specific comes first.
_ERROR_TYPES = (PreemptionError, StoppedError, UsageError, MeshwrightError)


def encode_error(error: Exception) -> dict[str, Any]:
    error_type = next((ours for ours in _ERROR_TYPES if isinstance(error, ours)), type(error))
    text = error.args[0] if isinstance(error, KeyError) and error.args else error  # A KeyError's text adds quotes.
    return {"type": error_type.__name__, "text": str(text), "notes": getattr(error, "__notes__", [])}


def decode_error(encoded: dict[str, Any]) -> Exception:
    """An error of any other type arrives as a RuntimeError that names it."""
    name = encoded["type"]
    ours_by_name = {error_type.__name__: error_type for error_type in _ERROR_TYPES}
    error_type = ours_by_name.get(name) or getattr(builtins, name, None)
    error: Exception = RuntimeError(f"{name}: {encoded['text']}")
    if isinstance(error_type, type) and issubclass(error_type, Exception):
        with suppress(TypeError):
            error = error_type(encoded["text"])
    for note in encoded["notes"]:
        error.add_note(note)
    return error
