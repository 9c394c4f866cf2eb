"""Atomic writes of a file or a folder: a reader sees all of it, or nothing."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from meshwright.errors import MeshwrightError, UsageError

__all__ = ["atomic_file", "atomic_folder"]


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Write a file atomically. The context gives a scratch path, which replaces `path` if the block raises no error.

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


def _check_vacant(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir() or any(folder.iterdir()):
        raise UsageError(f"{folder} already exists, and will not be overwritten. Name another folder, or remove it.")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Write a folder atomically. The context gives a scratch folder, which becomes `folder` if the block succeeds.

    Args:
        folder: The folder to make. It must not exist, or be empty.

    Raises:
        UsageError: The folder holds something already.
        MeshwrightError: The system refused a write, also one in the block.
    """
    _check_vacant(folder)
    folder = folder.resolve()
    scratch = folder.with_name(f".{folder.name}-{uuid.uuid4().hex[:8]}.partial")
    try:
        scratch.mkdir(parents=True)
        yield scratch
        if folder.exists():  # It is empty, but may be somebody's working directory.
            _check_vacant(folder)
            for path in scratch.iterdir():
                path.replace(folder / path.name)
        else:
            scratch.replace(folder)
    except OSError as error:
        raise MeshwrightError(f"{folder} could not be written: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
