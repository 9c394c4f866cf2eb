"""The cache folder, where the packages keep what can be made again.

The cache may be any folder of the user's. So a folder in it is removed only if it has our marker file.
"""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

__all__ = ["RECORD", "cache_folder", "list_cache_folders", "make_cache_folder", "remove_cache_folder"]

#: The name of the marker file, which says that Meshwright made a folder.
RECORD = ".made-by-meshwright"
_SECONDS_PER_DAY = 86400


def cache_folder(name: str) -> Path:
    """The path of a folder under MESHWRIGHT_CACHE, which is by default `meshwright` in the user's cache.

    Args:
        name: The folder's name, such as "tuning". It is not made.
    """
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    root = os.environ.get("MESHWRIGHT_CACHE") or Path(user_cache, "meshwright")
    return Path(root, name).absolute()


def make_cache_folder(folder: Path) -> None:
    """Make a folder in the cache, with the marker file that lets it be removed later.

    Args:
        folder: Its path. One that already holds something is left as it is, without a marker.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / RECORD).write_bytes(os.fsencode(folder.name))


def _has_marker(folder: Path) -> bool:
    """The marker holds its folder's name, so a copy that the user keeps under another name is the user's."""
    with suppress(OSError):
        return not folder.is_symlink() and (folder / RECORD).read_bytes() == os.fsencode(folder.name)
    return False


def list_cache_folders(root: Path, *, unused_days: float | None = None) -> list[Path]:
    """List the folders that `make_cache_folder` made.

    Args:
        root: The folder that holds them.
        unused_days: List only those that have not been modified for longer than this.
    """
    folders = []
    with suppress(OSError):
        for folder in filter(_has_marker, root.iterdir()):
            with suppress(OSError):  # Another process has removed it.
                if unused_days is None or time.time() - folder.stat().st_mtime > unused_days * _SECONDS_PER_DAY:
                    folders.append(folder)
    return folders


def remove_cache_folder(folder: Path, files: Iterable[str] | None = None) -> None:
    """Remove a folder that `make_cache_folder` made. Any other is left alone.

    Args:
        folder: Its path.
        files: The names of the files that we wrote. If given, any others stay, and the folder with them.
    """
    if not _has_marker(folder):
        return
    if files is None:
        shutil.rmtree(folder, ignore_errors=True)
        return
    written = set(files)
    with suppress(OSError):
        for path in list(folder.iterdir()):
            if path.name in written:
                path.unlink()
        (folder / RECORD).unlink()
        folder.rmdir()
