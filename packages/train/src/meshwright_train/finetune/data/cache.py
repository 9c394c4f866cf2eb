"""Folders of arrays that are made once, by whichever process comes first, and then mapped by all.

The others wait on a file lock, and not in a collective, which would time out.
"""

import atexit
import hashlib
import json
import logging
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from meshwright import MeshwrightError, unhurried
from meshwright.arrays import Array
from meshwright.files.cache import RECORD, cache_folder, make_own, own_folders, remove_own
from meshwright_checkpoint.storage.local import sync

_ABOUT = "about.json"
_UNUSED_DAYS = 30
_log = logging.getLogger("meshwright.train")


class Mapped:
    """A file as an array. What has been read counts as the process's memory until it is released."""

    def __init__(self, path: Path, dtype: Any) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else None
        self.array: Array = np.frombuffer(self._map or b"", dtype)

    def release(self) -> None:
        if self._map is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


def entry(inputs: object, make: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """The folder that `make` has filled for these inputs, and what it said about it."""
    folder = _root(cache_folder("data")) / hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    try:
        if (about := _about(folder)) is None:
            with unhurried(), FileLock(folder.with_suffix(".lock")):
                about = _about(folder) or _make(folder, make)
    except OSError as error:
        raise MeshwrightError(
            f"The tokens cannot be kept in {folder.parent} ({error}). Set MESHWRIGHT_CACHE to a folder with room."
        ) from error
    keep(folder)
    return folder, about


def keep(folder: Path) -> None:
    """Note that it is in use."""
    with suppress(OSError):
        os.utime(folder)


@cache
def _root(wanted: Path) -> Path:
    with suppress(OSError):
        wanted.mkdir(parents=True, exist_ok=True)
        if os.access(wanted, os.W_OK):
            return wanted
    _log.warning("%s cannot be written, so the tokens are not kept. Set MESHWRIGHT_CACHE to another folder.", wanted)
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(prefix="meshwright-"), ignore_errors=True)
    return Path(scratch)


def _about(folder: Path) -> dict[str, Any] | None:
    """None unless the folder is whole."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        about: dict[str, Any] = json.loads((folder / _ABOUT).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in about["sizes"].items()):
            return about
    return None


def _make(folder: Path, make: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """The folder is whole once it has the file that describes it, which therefore comes last."""
    _remove_unused(folder.parent)
    partial = folder.with_suffix(".partial")
    remove_own(partial)
    try:
        make_own(folder)
        make_own(partial)
        about = make(partial)
        files = [file for file in partial.iterdir() if file.name != RECORD]
        text = json.dumps(about | {"sizes": {file.name: file.stat().st_size for file in files}})
        (partial / _ABOUT).write_text(text, encoding="utf-8")
        for file in (*files, partial / _ABOUT):
            sync(file)
            file.replace(folder / file.name)
    finally:
        remove_own(partial)
    return dict(json.loads(text))


def _remove_unused(root: Path) -> None:
    """Of our own folders, those that a kill has left half made, and those that no run has used for a month."""
    for partial in (folder for folder in own_folders(root) if folder.suffix == ".partial"):
        with suppress(OSError, Timeout), FileLock(partial.with_suffix(".lock"), blocking=False):
            remove_own(partial)
    for folder in own_folders(root, unused_days=_UNUSED_DAYS):
        lock = folder.with_suffix(".lock")
        with suppress(OSError, Timeout), FileLock(lock, blocking=False):
            remove_own(folder, _written(folder))
            lock.unlink()


def _written(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return [*json.loads((folder / _ABOUT).read_bytes())["sizes"], _ABOUT]
    return []
