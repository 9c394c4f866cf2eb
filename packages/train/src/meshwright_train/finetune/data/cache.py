"""The data cache: folders of arrays that the first process builds, and that all processes then memory-map.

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
from meshwright.files.cache import RECORD, cache_folder, list_cache_folders, make_cache_folder, remove_cache_folder
from meshwright_checkpoint.storage.local import sync

_METADATA_FILE = "about.json"
_UNUSED_DAYS = 30
_log = logging.getLogger("meshwright.train")

#: What an entry records about its files, as JSON values.
Metadata = dict[str, Any]


class MappedArray:
    """A memory-mapped file, as a read-only array.

    Args:
        path: The file, which may be empty.
        dtype: The type of its items.
    """

    def __init__(self, path: Path, dtype: Any) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else None
        self.array: Array = np.frombuffer(self._map or b"", dtype)

    def release(self) -> None:
        """Drop the pages that have been read, which count as the process's memory until then."""
        if self._map is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


def entry(
    inputs: object, build: Callable[[Path], Metadata], is_current: Callable[[Path, Metadata], bool] = lambda *_: True
) -> tuple[Path, Metadata]:
    """Look up a cache entry, and build it if it is missing, damaged or out of date.

    Args:
        inputs: All that the content depends on. The cache key is a hash of its `repr`.
        build: Fills the folder that it is given, and returns the metadata.
        is_current: Checks what the entry depends on and only the entry knows, such as the files that the data name.

    Returns:
        The entry's folder and its metadata.
    """
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    folder = _writable_root(cache_folder("data")) / key
    try:
        metadata = _read_metadata(folder, is_current)
        if metadata is None:
            with unhurried(), FileLock(folder.with_suffix(".lock")):
                metadata = _read_metadata(folder, is_current) or _build_entry(folder, build)
    except OSError as error:
        raise MeshwrightError(
            f"The tokens cannot be kept in {folder.parent} ({error}). Set MESHWRIGHT_CACHE to a folder with room."
        ) from error
    mark_used(folder)
    return folder, metadata


def mark_used(folder: Path) -> None:
    """Touch an entry, so that it is not evicted.

    Args:
        folder: The entry's folder.
    """
    with suppress(OSError):
        os.utime(folder)


@cache
def _writable_root(root: Path) -> Path:
    """The cache's folder, or else a temporary one that lasts as long as this process."""
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    _log.warning("%s cannot be written, so the tokens are not kept. Set MESHWRIGHT_CACHE to another folder.", root)
    scratch = tempfile.mkdtemp(prefix="meshwright-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return Path(scratch)


def _read_metadata(folder: Path, is_current: Callable[[Path, Metadata], bool]) -> Metadata | None:
    """None unless every file of the entry is there, with its recorded size."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        metadata: Metadata = json.loads((folder / _METADATA_FILE).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in metadata["sizes"].items()):
            return metadata if is_current(folder, metadata) else None
    return None


def _build_entry(folder: Path, build: Callable[[Path], Metadata]) -> Metadata:
    """The entry counts as complete once it has its metadata file, which is therefore moved in last."""
    _evict(folder.parent)
    partial = folder.with_suffix(".partial")
    remove_cache_folder(partial)
    try:
        make_cache_folder(folder)
        make_cache_folder(partial)
        metadata = build(partial)
        files = [file for file in partial.iterdir() if file.name != RECORD]
        sizes = {file.name: file.stat().st_size for file in files}
        text = json.dumps(metadata | {"sizes": sizes})
        (partial / _METADATA_FILE).write_text(text, encoding="utf-8")
        for file in (*files, partial / _METADATA_FILE):
            sync(file)
            file.replace(folder / file.name)
    finally:
        remove_cache_folder(partial)
    return dict(json.loads(text))


def _evict(root: Path) -> None:
    """Of our own folders, remove those that a kill has left unfinished, and those that no run has used for a month."""
    for folder in list_cache_folders(root):
        if folder.suffix == ".partial":
            with suppress(OSError, Timeout), FileLock(folder.with_suffix(".lock"), blocking=False):
                remove_cache_folder(folder)
    for folder in list_cache_folders(root, unused_days=_UNUSED_DAYS):
        lock = folder.with_suffix(".lock")
        with suppress(OSError, Timeout), FileLock(lock, blocking=False):
            remove_cache_folder(folder, _recorded_files(folder))
            lock.unlink()


def _recorded_files(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        metadata = json.loads((folder / _METADATA_FILE).read_bytes())
        return [*metadata["sizes"], _METADATA_FILE]
    return []
