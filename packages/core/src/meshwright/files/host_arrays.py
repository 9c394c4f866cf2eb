"""Arrays for offloaded state: in the host's memory, or in files that are mapped into it.

The kernel moves a mapped file's pages between the disk and whatever memory is free, so such an array can be used like
any other. `prefetch` and `release_pages` only tell it what comes next, and what is done with.
"""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.errors import MeshwrightError, UsageError

__all__ = ["Host", "HostArray", "disk_of", "prefetch", "release_pages", "uses_disk"]

# Arrays share files of at least this size, since each mapping holds a file descriptor.
_FILE_BYTES = 2**28


class HostArray(np.ndarray[Any, Any]):
    """An array that `Host` has made. It is changed in place, and only by loading or by an optimizer's step."""


class Host:
    """Makes the arrays of offloaded state.

    Args:
        folder: On a local disk, where they are kept. Their files have no names, so they vanish with the process,
            however it ends. With None, they are kept in memory.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._file: _MappedFile | None = None
        if folder is None:
            return
        if not hasattr(os, "posix_fallocate"):
            raise UsageError("sharding.offload_folder needs Linux. Remove the key.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = _MappedFile(self, _FILE_BYTES)
        except OSError as error:
            raise UsageError(f"sharding.offload_folder = {folder} cannot be used: {error.strerror}.") from None

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> HostArray:
        """A new array. Its room on the disk is reserved now, so that no later write can find the disk full.

        Args:
            shape: Its shape.
            dtype: Its NumPy dtype.
        """
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._file is None or not size:
            return np.zeros(shape, dtype).view(HostArray)
        try:
            if self._file.used + size > len(self._file.mapping):
                self._file = _MappedFile(self, max(size, _FILE_BYTES))
            array: HostArray = self._file.take(size).view(dtype).reshape(shape).view(HostArray)
        except OSError as error:
            raise MeshwrightError(
                f"sharding.offload_folder = {self.folder} has no room for the run's state: {error.strerror}. Free some "
                "space, or name another folder. The checkpoints are as they were."
            ) from None
        return array


class _MappedFile:
    def __init__(self, host: Host, size: int) -> None:
        self.host = host
        self.used = 0
        with tempfile.TemporaryFile(dir=host.folder) as file:
            file.truncate(size)
            self.mapping = mmap.mmap(file.fileno(), size)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self.address = np.frombuffer(self.mapping, np.uint8).ctypes.data
        _files.add(self)

    def take(self, size: int) -> Any:
        start = self.used
        os.posix_fallocate(self._descriptor, start, size)
        self.used += size + -size % mmap.PAGESIZE
        array = np.frombuffer(self.mapping, np.uint8, size, start)
        weakref.finalize(array, self._give_back, start, size).atexit = False
        return array

    def _give_back(self, start: int, size: int) -> None:
        with suppress(OSError):  # Not every file system can make a hole.
            self.mapping.madvise(mmap.MADV_REMOVE, start, size)


_files: weakref.WeakSet[_MappedFile] = weakref.WeakSet()


def uses_disk() -> bool:
    """Whether this process keeps any array on a disk."""
    return bool(_files)


def disk_of(address: int) -> Host | None:
    """The `Host` on whose disk an array lies, or None if it is in memory.

    Args:
        address: That of the array's first element.
    """
    return next((file.host for file in list(_files) if 0 <= address - file.address < len(file.mapping)), None)


def release_pages() -> None:
    """Take the pages of all arrays on a disk out of this process's memory. The kernel caches them while it has room."""
    for file in list(_files):
        file.mapping.madvise(mmap.MADV_DONTNEED)


def prefetch(arrays: Iterable[Any]) -> None:
    """Start to read arrays from the disk, on another thread.

    Args:
        arrays: Contiguous NumPy arrays. Those in memory are passed over.
    """
    for array in arrays:
        if array.size and disk_of(array.ctypes.data) is not None:
            a_byte_of_each_page = array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE]
            _reading_thread().submit(a_byte_of_each_page.max)


@cache
def _reading_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "prefetch")
