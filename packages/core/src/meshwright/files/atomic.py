"""Writes a file or a folder so that a reader sees all of it, or nothing."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meshwright.errors import MeshwrightError, UsageError

__all__ = ["atomic_file", "atomic_folder"]


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Gives a scratch path, whose file replaces `path` if the block ends without an error.

    Args:
        path: The file to make or replace. Its folder is made if need be.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_vacant(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} already exists, and will not be overwritten. Name another folder, or remove it.")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder that takes the name `folder` once it is complete."""
    check_vacant(folder)
    folder = folder.resolve()
    scratch = folder.with_name(f".{folder.name}-{uuid.uuid4().hex[:8]}.partial")
    try:
        scratch.mkdir(parents=True)
        yield scratch
        if folder.exists():  # It is empty, but may be somebody's working directory.
            check_vacant(folder)
            for path in scratch.iterdir():
                path.replace(folder / path.name)
        else:
            scratch.replace(folder)
    except OSError as error:
        raise MeshwrightError(f"{folder} could not be written: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
