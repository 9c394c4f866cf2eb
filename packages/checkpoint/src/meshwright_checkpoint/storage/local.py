"""A folder on a local or mounted disk."""

import errno
import io
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from meshwright import UsageError
from meshwright.interfaces import Storage
from meshwright.options import locate

__all__ = ["sync"]

# After this many bytes the disk is told to start, so that it works while the next are copied.
_WRITE_BACK = 2**23


class LocalStorage(Storage):
    is_cached = True

    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        if options:
            raise UsageError(f"storage_options are for URLs, and {location} is a local folder. Remove them.")
        self.root = locate(location.removeprefix("file://")).resolve()
        super().__init__(str(self.root), options)

    def sizes(self, folder: str = "") -> dict[str, int]:
        found = {}
        with suppress(FileNotFoundError), os.scandir(self.root / folder) as entries:
            for entry in entries:
                name = f"{folder}/{entry.name}".removeprefix("/")
                with suppress(FileNotFoundError):
                    if not entry.is_dir():
                        found[name] = entry.stat().st_size
                    elif entry.name != "lost+found" and not (folder and entry.is_symlink()):
                        found |= self.sizes(name)
        return found

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def open(self, name: str, start: int, size: int) -> io.BufferedIOBase:
        (file := (self.root / name).open("rb")).seek(start)
        return file

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        path = self.root / name
        scratch = path.with_name(f"{path.name}.tmp")
        if path.parent.is_symlink():  # A step that was linked here belongs to another folder.
            path.parent.unlink()
        _make(path.parent)
        try:
            with scratch.open("wb") as file:
                begun = 0
                for chunk in chunks:
                    file.write(chunk)
                    if file.tell() - begun >= _WRITE_BACK and hasattr(os, "posix_fadvise"):
                        os.posix_fadvise(file.fileno(), begun, file.tell() - begun, os.POSIX_FADV_DONTNEED)
                        begun = file.tell()
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
        sync(path.parent)

    def delete(self, name: str) -> None:
        path = self.root / name
        if path.parent.is_symlink():
            return
        path.unlink(missing_ok=True)
        if path.parent != self.root:
            with suppress(OSError):
                path.parent.rmdir()

    def lock(self) -> Callable[[], None] | None:
        _make(self.root)
        lock = FileLock(self.root / ".lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise BlockingIOError from None
        except NotImplementedError:  # The file system has no locks.
            return None
        return lock.release


def _make(folder: Path) -> None:
    if not folder.is_dir():
        _make(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    """Make a file, or a folder's entries, durable. Some systems cannot do that for a folder."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP):
            raise
