"""Imports transformers for its configs and tokenizers alone, which takes a third of the time and memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

__all__ = ["transformers_without_torch"]


@contextmanager
def transformers_without_torch() -> Iterator[None]:
    """A context in which transformers acts as if torch were not installed. Only a command may enter it.

    It does nothing if either is imported already. Anything else may still import torch. Afterwards, transformers is
    imported anew by whatever needs it.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]  # To Python, it then cannot be found.
    try:
        import_module("transformers").is_torch_available()  # It keeps the answer.
    finally:
        del sys.modules["torch"]
    try:
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]
