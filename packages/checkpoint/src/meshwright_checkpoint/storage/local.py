"""The storage for a folder on a local or mounted disk."""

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
_WRITE_BACK_BYTES = 2**23


class LocalStorage(Storage):
    """A local folder. Each write is atomic and durable."""

    is_cached = True

    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        if options:
            raise UsageError(f"storage_options are for URLs, and {location} is a local folder. Remove them.")
        self.root = locate(location.removeprefix("file://")).resolve()
        super().__init__(str(self.root), options)

    def sizes(self, folder: str = "") -> dict[str, int]:
        sizes = {}
        with suppress(FileNotFoundError), os.scandir(self.root / folder) as entries:
            for entry in entries:
                name = f"{folder}/{entry.name}".removeprefix("/")
                with suppress(FileNotFoundError):
                    if not entry.is_dir():
                        sizes[name] = entry.stat().st_size
                    elif entry.name != "lost+found" and not (folder and entry.is_symlink()):
                        sizes |= self.sizes(name)
        return sizes

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def open(self, name: str, start: int, size: int) -> io.BufferedIOBase:
        file = (self.root / name).open("rb")
        file.seek(start)
        return file

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        path = self.root / name
        scratch = path.with_name(f"{path.name}.tmp")
        if path.parent.is_symlink():  # A step that was linked here belongs to another folder.
            path.parent.unlink()
        _make_folder(path.parent)
        try:
            with scratch.open("wb") as file:
                _write_and_sync(file, chunks)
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
        _make_folder(self.root)
        lock = FileLock(self.root / ".lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise BlockingIOError from None
        except NotImplementedError:  # The file system has no locks.
            return None
        return lock.release


def _write_and_sync(file: io.BufferedWriter, chunks: Iterable[bytes | memoryview]) -> None:
    written_back = 0
    for chunk in chunks:
        file.write(chunk)
        pending = file.tell() - written_back
        if pending >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), written_back, pending, os.POSIX_FADV_DONTNEED)
            written_back += pending
    file.flush()
    os.fsync(file.fileno())


def _make_folder(folder: Path) -> None:
    """`mkdir -p`, with each new entry made durable."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    """Call `fsync` on a file or a folder, so that its content or its entries survive a crash.

    Args:
        path: The file or folder. Some systems cannot sync a folder, which is no error.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP):
            raise
