"""Where the packages keep what can be made again.

The cache may be any folder of the user's. So a folder in it is removed only if it holds the record that we made it.
"""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

__all__ = ["RECORD", "cache_folder", "make_own", "own_folders", "remove_own"]

RECORD = ".made-by-meshwright"


def cache_folder(name: str) -> Path:
    """`name` under MESHWRIGHT_CACHE, which is by default `meshwright` in the user's cache. It may not exist yet."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "meshwright")  # noqa: PTH111
    return Path(os.environ.get("MESHWRIGHT_CACHE") or usual, name).absolute()


def make_own(folder: Path) -> None:
    """Make a folder, with the record that it is ours. One that already holds something is left as it is."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / RECORD).write_bytes(os.fsencode(folder.name))


def is_own(folder: Path) -> bool:
    """The record names its folder, so a copy that the user keeps under another name is the user's."""
    with suppress(OSError):
        return not folder.is_symlink() and (folder / RECORD).read_bytes() == os.fsencode(folder.name)
    return False


def own_folders(root: Path, *, unused_days: float | None = None) -> list[Path]:
    """Ours in `root`: all, or those that have not been touched for `unused_days`."""
    found = []
    with suppress(OSError):
        for folder in filter(is_own, root.iterdir()):
            with suppress(OSError):  # Another process has removed it.
                if unused_days is None or time.time() - folder.stat().st_mtime > unused_days * 86400:
                    found.append(folder)
    return found


def remove_own(folder: Path, files: Iterable[str] | None = None) -> None:
    """Remove a folder, if it is ours. Given the `files` that we wrote, any others stay, and the folder with them."""
    if not is_own(folder):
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
