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

_CHUNK_BYTES = 2**20
# These name another file in each process.
_DESCRIPTOR_PATHS = ("/dev/stdin", "/dev/fd", "/proc/self/fd")


class Copy(NamedTuple):
    """A copy of a stream.

    Attributes:
        path: Where any of the user's processes on this host can open it.
        digest: A hash of its content.
    """

    path: Path
    digest: str


_served: dict[Path, Copy] = {}


def is_stream(path: Path) -> bool:
    """Whether a path is a pipe, a device or a file descriptor.

    Args:
        path: An absolute path, which need not exist.
    """
    with suppress(OSError):  # Whoever reads it says what is wrong.
        return any(map(path.is_relative_to, _DESCRIPTOR_PATHS)) or path.is_fifo() or path.is_char_device()
    return False


def copy_of(path: Path) -> Copy | None:
    """The copy that is served in the place of a stream, if there is one.

    Args:
        path: The stream's path.
    """
    return _served.get(path)


@contextmanager
def serving(copies: Mapping[Path, Copy]) -> Iterator[None]:
    """Within this block, the data files of this process are read from their copies.

    Args:
        copies: Each stream's path, and its copy.
    """
    _served.update(copies)
    try:
        yield
    finally:
        for path in copies:
            del _served[path]


def chunks_of(path: Path) -> Iterator[bytes]:
    """Read a stream in chunks.

    Args:
        path: The stream's path.
    """
    with reading(path), path.open("rb") as file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


def broadcast_chunks(path: Path, run: Run) -> Iterator[bytes]:
    """Read a stream on rank 0, and broadcast its chunks.

    It is for a launcher's processes, which would each get a part of the data if all read one pipe.

    Args:
        path: The stream's path.
        run: The run, all of whose ranks must call this.
    """
    pipe = _pipe_identity(path)
    rank_zero_pipe = run.broadcast(pipe)
    if pipe is not None and pipe != rank_zero_pipe:
        # srun gives each task the input, and waits for all to take it.
        threading.Thread(target=_drain, args=(path,), daemon=True).start()
    chunks = chunks_of(path)

    def next_chunk_as_text() -> str:
        return base64.b64encode(next(chunks, b"")).decode()

    while text := run.on_rank_zero(next_chunk_as_text):
        yield base64.b64decode(text)


@contextmanager
def copied(chunks: Iterable[bytes]) -> Iterator[Copy]:
    """Copy a stream into a temporary file. On Linux that has no name, so not even a kill leaves it behind.

    Args:
        chunks: The stream's content.
    """
    descriptors = Path(f"/proc/{os.getpid()}/fd")
    is_nameless = descriptors.is_dir()
    open_temporary = tempfile.TemporaryFile if is_nameless else tempfile.NamedTemporaryFile
    digest = hashlib.sha256()
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open_temporary(buffering=0, prefix="meshwright-"))
            with unhurried(), os.fdopen(file.fileno(), "wb", closefd=False) as writer:
                for chunk in chunks:
                    digest.update(chunk)
                    writer.write(chunk)
        except OSError as error:
            raise MeshwrightError(
                f"The piped data cannot be copied ({error.strerror}). Set TMPDIR to a folder with room."
            ) from error
        path = descriptors / str(file.fileno()) if is_nameless else Path(file.name)
        yield Copy(path, digest.hexdigest())


def _pipe_identity(path: Path) -> str | None:
    if not path.is_fifo():
        return None
    status = path.stat()
    return f"{socket.gethostname()} {status.st_dev} {status.st_ino}"


def _drain(path: Path) -> None:
    with suppress(MeshwrightError):
        for _ in chunks_of(path):
            pass
