"""Finds the storage plugin that serves a path or URL."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from meshwright import MeshwrightError, PluginError, UsageError
from meshwright.errors import summary
from meshwright.interfaces import Storage
from meshwright.options import is_url
from meshwright.registry import registry

__all__ = ["open_storage", "reaching", "reason"]


def open_storage(folder: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Storage:
    if not isinstance(folder, str | os.PathLike) or not (location := os.fspath(folder)):
        raise UsageError(f"A checkpoint folder is a path or a URL, not {folder!r}.")
    scheme = location.partition("://")[0] if is_url(location) else "file"
    entry = registry().find("storages", scheme if scheme in registry().names("storages") else "fsspec")
    kind = entry.load()
    if not (isinstance(kind, type) and issubclass(kind, Storage)):
        raise PluginError(f"In the plugin {entry.plugin}, {scheme} is not a subclass of Storage.")
    return kind(location, options or {})


def reason(error: BaseException) -> str:
    if isinstance(error, MeshwrightError):
        return str(error).removesuffix(".")
    return (isinstance(error, OSError) and error.strerror) or summary(error).removesuffix(".")


@contextmanager
def reaching(storage: Storage, name: str = "") -> Iterator[None]:
    """Around a storage's calls. Its failure says nothing of the files, so it must never count as damage."""
    try:
        yield
    except (MeshwrightError, MemoryError):
        raise
    except Exception as error:  # Each file system of fsspec has errors of its own.
        place = f"{storage.location}/{name}".removesuffix("/")
        raise MeshwrightError(f"{place} cannot be reached: {reason(error)}. Check it, and try again.") from error
