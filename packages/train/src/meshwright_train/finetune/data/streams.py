"""Data that can be read only once, or only by one process: a named pipe, /dev/stdin, or a shell's `<(...)`.

A command reads such a stream into a copy. The plan keeps the stream's path, and whoever opens that gets the copy.
"""

import base64
import hashlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from meshwright import MeshwrightError, Run, unhurried
from meshwright.files.text import reading

_CHUNK = 2**20
# These name another file in each process.
_DESCRIPTORS = ("/dev/stdin", "/dev/fd", "/proc/self/fd")


class Copy(NamedTuple):
    """Any of the user's processes on this host can open `path`."""

    path: Path
    digest: str


_served: dict[Path, Copy] = {}


def is_stream(path: Path) -> bool:
    with suppress(OSError):  # Whoever reads it says what is wrong.
        return any(map(path.is_relative_to, _DESCRIPTORS)) or path.is_fifo() or path.is_char_device()
    return False


def copy_of(path: Path) -> Copy | None:
    return _served.get(path)


@contextmanager
def serving(copies: Mapping[Path, Copy]) -> Iterator[None]:
    _served.update(copies)
    try:
        yield
    finally:
        for path in copies:
            del _served[path]


def chunks_of(path: Path) -> Iterator[bytes]:
    with reading(path), path.open("rb") as file:
        yield from iter(partial(file.read, _CHUNK), b"")


def first_ranks_chunks(path: Path, run: Run) -> Iterator[bytes]:
    """Under a launcher, where processes that read one pipe would each get a part of it."""
    own = _identity(path)
    if run.broadcast(own) != own and own is not None:
        # srun gives each task the input, and waits for all to take it.
        threading.Thread(target=_drain, args=(path,), daemon=True).start()
    chunks = chunks_of(path)
    while text := run.on_rank_zero(lambda: base64.b64encode(next(chunks, b"")).decode()):
        yield base64.b64decode(text)


@contextmanager
def copied(chunks: Iterable[bytes]) -> Iterator[Copy]:
    """On Linux the copy has no name in any folder, so not even a kill leaves it behind."""
    descriptors = Path(f"/proc/{os.getpid()}/fd")
    is_nameless = descriptors.is_dir()
    digest = hashlib.sha256()
    with ExitStack() as stack:
        try:
            make = tempfile.TemporaryFile if is_nameless else tempfile.NamedTemporaryFile
            file = stack.enter_context(make(buffering=0, prefix="meshwright-"))
            with unhurried(), os.fdopen(file.fileno(), "wb", closefd=False) as writer:
                for chunk in chunks:
                    digest.update(chunk)
                    writer.write(chunk)
        except OSError as error:
            raise MeshwrightError(
                f"The piped data cannot be copied ({error.strerror}). Set TMPDIR to a folder with room."
            ) from error
        yield Copy(descriptors / str(file.fileno()) if is_nameless else Path(file.name), digest.hexdigest())


def _identity(path: Path) -> str | None:
    if not path.is_fifo():
        return None
    facts = path.stat()
    return f"{socket.gethostname()} {facts.st_dev} {facts.st_ino}"


def _drain(path: Path) -> None:
    with suppress(MeshwrightError):
        for _ in chunks_of(path):
            pass
