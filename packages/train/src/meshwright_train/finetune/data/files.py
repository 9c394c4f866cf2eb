"""Finds the data files that a path, a folder, a glob or a URL stands for, and opens them."""

import atexit
import gzip
import hashlib
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any, cast

import fsspec

from meshwright import MeshwrightError, UsageError
from meshwright.errors import summary
from meshwright.files.text import reading, text_blocks
from meshwright.redaction import redacted
from meshwright.registry import registry
from meshwright_checkpoint.storage import open_storage, reaching
from meshwright_train.finetune.data import streams

_GLOB_CHARACTER = re.compile(r"[*?[]")
_URL_WITH_QUERY = re.compile(r"^(https?://[^?]*)\?.*")
_GZIP_MAGIC = b"\x1f\x8b\x08"
_CHUNK_BYTES = 2**20
# The keys of a remote file's metadata that change with its content.
_VERSION_KEYS = ("etag", "lastmodified", "last-modified", "mtime", "updated", "generation", "blob_id")


@dataclass(frozen=True)
class DataFile:
    """A local or remote file of data.

    Attributes:
        name: Its path or URL, without credentials.
        size: Its size in bytes, as it is stored.
        stamp: A fingerprint for the cache key, which changes with the content.
        raw: Opens it as it is stored.
        has_changed: Whether it has been written to since it was found.
    """

    name: str
    size: int
    stamp: str
    raw: Callable[[], IO[bytes]]
    has_changed: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", redacted(self.name))

    @property
    def suffix(self) -> str:
        """The file's extension in lower case, without a URL's query or gzip's own extension."""
        name = _URL_WITH_QUERY.sub(r"\1", self.name).lower()
        return PurePosixPath(name.removesuffix(".gz").removesuffix(".gzip")).suffix

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file for reading, and decompress it if it is gzip."""
        with _explaining_errors(self.name), ExitStack() as stack:
            file = stack.enter_context(self.raw())
            is_gzip = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            file.seek(0)
            try:
                yield cast(IO[bytes], stack.enter_context(gzip.open(file))) if is_gzip else file
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise UsageError(f"{self.name} is damaged or cut short ({error}). Copy or pack it again.") from None

    def blocks(self) -> Generator[str, None, None]:
        """Read the file as text, a block at a time."""
        with self.open() as file:
            yield from text_blocks(file, self.name)


def find(location: Path | str) -> list[DataFile]:
    """List a source's files in natural order, with numbers by value. Hidden files and folders are skipped.

    Args:
        location: A `Path` to a file, a folder or a glob, or a URL as a string.
    """
    if isinstance(location, str):
        return _find_at_url(location)
    root = next(folder for folder in (location, *location.parents) if folder.is_dir())
    is_folder = root == location
    pattern = str(location.relative_to(root))
    if not is_folder and (os.path.lexists(location) or not _GLOB_CHARACTER.search(pattern)):
        return [_local_file(location)]
    with reading(location):
        matches = [root] if is_folder else list(root.glob(pattern.replace("**.", "**/*.")))
        paths = {path for match in matches for path in _walk(match) if not _is_hidden(path.relative_to(root).parts)}
    if not paths:
        raise UsageError(f"{location} {'has' if is_folder else 'matches'} no file. Check the path.")
    return sorted(map(_local_file, paths), key=_natural_order)


def root_of(location: Path | str) -> PurePath:
    """The folder itself, or for a glob the folder that holds all that it can match.

    Args:
        location: A folder or a glob.
    """
    literal_start, *after_wildcards = _GLOB_CHARACTER.split(str(location))
    return PurePath(literal_start.rpartition("/")[0] if after_wildcards else literal_start)


def _walk(path: Path) -> Iterator[Path]:
    """The file itself, or the files under a folder. Links are followed, but not round a loop."""

    def reraise(error: OSError) -> None:
        raise error

    if not path.is_dir():
        yield path
        return
    visited = set()
    for folder, subfolders, names in os.walk(path, onerror=reraise, followlinks=True):
        visited.add(os.path.realpath(folder))
        visible = (name for name in subfolders if not name.startswith("."))
        subfolders[:] = [name for name in visible if os.path.realpath(Path(folder, name)) not in visited]
        yield from (Path(folder, name) for name in names)


def _is_hidden(path_parts: Iterable[str]) -> bool:
    return any(part.startswith((".", "~$")) or part == "__MACOSX" for part in path_parts)


def _natural_order(file: DataFile) -> tuple[str, str]:
    zero_padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name)
    return zero_padded, file.name


def _local_file(path: Path) -> DataFile:
    def current_stamp() -> str:
        with reading(path):
            status = path.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    copy = streams.copy_of(path)
    if copy is not None:
        return DataFile(str(path), copy.path.stat().st_size, copy.digest, lambda: copy.path.open("rb"))
    stamp = current_stamp()
    if not path.is_file():  # It is a pipe.
        with reading(path), path.open("rb") as file:
            return _temporary_copy(str(path), _read_chunks(file))
    return DataFile(str(path), path.stat().st_size, stamp, lambda: path.open("rb"), lambda: current_stamp() != stamp)


def _download(url: str, filesystem: Any, path: str) -> DataFile:
    options = {"block_size": 0} if url.startswith("http") else {}
    with filesystem.open(path, "rb", **options) as file:
        return _temporary_copy(url, _read_chunks(file))


def _read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, _CHUNK_BYTES), b"")


def _temporary_copy(name: str, chunks: Iterable[bytes]) -> DataFile:
    """For what cannot be read twice, or does not say whether it has changed."""
    digest = hashlib.sha256()
    with tempfile.NamedTemporaryFile(prefix="meshwright-", delete=False) as copy:
        path = Path(copy.name)
        atexit.register(path.unlink, missing_ok=True)
        for chunk in chunks:
            digest.update(chunk)
            copy.write(chunk)
    return DataFile(name, path.stat().st_size, digest.hexdigest(), lambda: path.open("rb"))


def _find_at_url(url: str) -> list[DataFile]:
    scheme = url.partition("://")[0]
    if scheme in registry().names("storages"):
        folder, _, name = url.rpartition("/")
        storage = open_storage(folder)
        with reaching(storage, name), reading(url):
            return [_temporary_copy(url, [storage.read(name)])]
    try:
        filesystem, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError, TypeError) as error:
        raise UsageError(f"{url} cannot be opened ({summary(error)}).") from error
    with _explaining_errors(url):
        if scheme in ("http", "https"):  # They list no folders, and may not let a reader seek.
            return [_download(url, filesystem, root)]
        files = [
            _remote_file(url if path == root else f"{scheme}://{path}", filesystem, path, info)
            for path, info in _list_remote_files(filesystem, root)
        ]
    if not files:
        raise UsageError(f"The file {url} does not exist. Check the URL.")
    return sorted(files, key=_natural_order)


def _list_remote_files(filesystem: Any, root: str) -> Iterator[tuple[str, dict[str, Any]]]:
    list_entries = filesystem.glob if _GLOB_CHARACTER.search(root) else filesystem.find
    base = _GLOB_CHARACTER.split(root)[0].rpartition("/")[0]
    for path, info in list_entries(root, detail=True).items():
        is_hidden = path != root and _is_hidden(path.removeprefix(base).split("/"))
        if info["type"] == "file" and not is_hidden:
            yield path, info


def _remote_file(name: str, filesystem: Any, path: str, info: dict[str, Any]) -> DataFile:
    versions = [str(value) for key, value in sorted(info.items()) if key.lower() in _VERSION_KEYS]
    if not versions:
        return _download(name, filesystem, path)
    stamp = " ".join([str(info["size"]), *versions])
    return DataFile(name, info["size"], stamp, partial(filesystem.open, path, "rb"))


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    """Turn the errors of reading a path or a URL into ours."""
    if "://" not in name:
        with reading(name):
            yield
        return
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"The file {name} does not exist. Check the URL.") from None
    except (MeshwrightError, MemoryError):
        raise
    except Exception as error:  # Each file system of fsspec has errors of its own.
        raise MeshwrightError(f"{name} cannot be reached: {summary(error)}. Check it, and try again.") from error
