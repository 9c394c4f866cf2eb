"""Remembers what is slow to find out about a model, from one command to the next.

A fact is forgotten when any package is installed or removed, or when Meshwright's own source changes. Only commands
use facts: a user's program may have patched a model's code, which no key would show.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from meshwright.files.atomic import atomic_file
from meshwright.files.cache import cache_folder, list_cache_folders, make_cache_folder, remove_cache_folder

__all__ = ["file_stamps", "recall", "remember", "remembering_facts"]

_FILE = "facts.json"
_UNUSED_DAYS = 30
_OWN_PACKAGES = ("meshwright", "meshwright_layers", "meshwright_quant", "meshwright_train")
_are_remembered = False


@contextmanager
def remembering_facts() -> Iterator[None]:
    """The context of a command or its worker. Outside it, `recall` finds nothing and `remember` keeps nothing."""
    global _are_remembered
    former = _are_remembered
    _are_remembered = True
    try:
        yield
    finally:
        _are_remembered = former


def recall(key: object) -> Any:
    """What was remembered under a key. None if nothing was, or if its file is damaged.

    Args:
        key: All that the facts depend on, but for the installed code. Its `repr` counts.
    """
    if not _are_remembered:
        return None
    folder = _folder_of(key)
    with suppress(OSError, ValueError):
        facts = json.loads((folder / _FILE).read_bytes())
        with suppress(OSError):
            os.utime(folder)
        return facts
    return None


def remember(key: object, facts: Any) -> None:
    """Keep facts for `recall`, if the cache can be written.

    Args:
        key: As in `recall`.
        facts: JSON values.
    """
    if not _are_remembered:
        return
    folder = _folder_of(key)
    with suppress(OSError):
        for unused in list_cache_folders(folder.parent, unused_days=_UNUSED_DAYS):
            remove_cache_folder(unused, [_FILE])
        make_cache_folder(folder)
        with atomic_file(folder / _FILE) as scratch:
            scratch.write_text(json.dumps(facts), encoding="utf-8")


def file_stamps(folder: Path, pattern: str) -> list[tuple[str, int, int]]:
    """For a key: the path, size and time of change of each matching file.

    Args:
        folder: Where the files are.
        pattern: As `Path.glob` takes it.
    """
    statuses = {str(path): path.stat() for path in sorted(folder.glob(pattern)) if path.is_file()}
    return [(path, status.st_size, status.st_ctime_ns) for path, status in statuses.items()]


def _folder_of(key: object) -> Path:
    return cache_folder("models") / hashlib.sha256(repr((_installed_code(), key)).encode()).hexdigest()[:32]


@cache
def _installed_code() -> str:
    """An install from a checkout changes without a new version, so our own files count too."""
    distributions = sorted({path.name for folder in sys.path for path in Path(folder).glob("*.dist-info")})
    specs = filter(None, map(find_spec, _OWN_PACKAGES))
    sources = [file_stamps(Path(spec.origin).parent, "**/*.py") for spec in specs if spec.origin]
    return hashlib.sha256(repr((sys.version, distributions, sources)).encode()).hexdigest()
