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
    """Open a folder through the storage plugin for its URL scheme. A scheme with no plugin of its own goes to fsspec.

    Args:
        folder: A local path or a URL.
        options: Options for the URL's file system, such as its endpoint.
    """
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise UsageError(f"A checkpoint folder is a path or a URL, not {folder!r}.")
    location = os.fspath(folder)
    scheme = location.partition("://")[0] if is_url(location) else "file"
    has_plugin = scheme in registry().names("storages")
    entry = registry().find("storages", scheme if has_plugin else "fsspec")
    storage_class = entry.load()
    if not (isinstance(storage_class, type) and issubclass(storage_class, Storage)):
        raise PluginError(f"In the plugin {entry.plugin}, {scheme} is not a subclass of Storage.")
    return storage_class(location, options or {})


def reason(error: BaseException) -> str:
    """Describe an error in a short phrase with no full stop, to go inside another message.

    Args:
        error: Any exception, usually a storage's.

    >>> reason(OSError(28, "No space left on device"))
    'No space left on device'
    """
    if isinstance(error, MeshwrightError):
        return str(error).removesuffix(".")
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return summary(error).removesuffix(".")


@contextmanager
def reaching(storage: Storage, name: str = "") -> Iterator[None]:
    """Turn a storage's errors inside the block into a `MeshwrightError` that says what cannot be reached.

    Such a failure says nothing of the files, so it must never count as damage.

    Args:
        storage: The storage that the block calls.
        name: The file or subfolder to name in the message.
    """
    try:
        yield
    except (MeshwrightError, MemoryError):
        raise
    except Exception as error:  # Each file system of fsspec has errors of its own.
        location = f"{storage.location}/{name}".removesuffix("/")
        raise MeshwrightError(f"{location} cannot be reached: {reason(error)}. Check it, and try again.") from error
