"""The storage for a folder at any URL that fsspec knows, such as an S3 or GCS bucket."""

import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import fsspec

from meshwright import UsageError
from meshwright.errors import summary
from meshwright.interfaces import Storage


class FsspecStorage(Storage):
    """A remote folder. `files` is fsspec's file system, and `root` the folder's path in it."""

    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        super().__init__(location.rstrip("/"), options)
        try:
            # Other processes change the folder, so no listing may be remembered.
            self.files, root = fsspec.core.url_to_fs(location, **{"use_listings_cache": False, **options})
        except (ImportError, ValueError, TypeError) as error:
            raise UsageError(f"{location} cannot be opened ({summary(error)}).") from error
        self.root = root.rstrip("/")

    def sizes(self, folder: str = "") -> dict[str, int]:
        try:
            entries = self.files.find(f"{self.root}/{folder}".rstrip("/"), detail=True)
        except FileNotFoundError:
            return {}
        return {
            path.removeprefix(f"{self.root}/"): int(info["size"])
            for path, info in entries.items()
            if info["type"] == "file" and not path.endswith("/")
        }

    def read(self, name: str) -> bytes:
        return bytes(self.files.cat_file(f"{self.root}/{name}"))

    def open(self, name: str, start: int, size: int) -> io.BufferedIOBase:
        return io.BytesIO(self.files.cat_file(f"{self.root}/{name}", start=start, end=start + size))

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        path = f"{self.root}/{name}"
        try:
            file = self.files.open(path, "wb")
        except FileNotFoundError:  # This file system has real folders.
            self.files.makedirs(path.rpartition("/")[0], exist_ok=True)
            file = self.files.open(path, "wb")
        with file:
            try:
                for chunk in chunks:
                    file.write(chunk)
            except BaseException:
                _abort_upload(file)
                raise

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.files.rm_file(f"{self.root}/{name}")


def _abort_upload(file: Any) -> None:
    """Closing an upload would publish the part that has been written."""
    if isinstance(file, fsspec.spec.AbstractBufferedFile):
        file.closed = True
        with suppress(Exception):  # It must not hide why the write failed.
            file.discard()
