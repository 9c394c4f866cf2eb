"""Finds the files that a path, a folder, a glob or a URL stands for, and opens them."""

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
from meshwright_train.finetune.data.streams import copy_of

_GLOB = re.compile(r"[*?[]")
_QUERY = re.compile(r"^(https?://[^?]*)\?.*")
# What file systems say of a file that changes with its content.
_VERSIONS = ("etag", "lastmodified", "last-modified", "mtime", "updated", "generation", "blob_id")


@dataclass(frozen=True)
class DataFile:
    """`stamp` changes with the content."""

    name: str
    size: int
    stamp: str
    raw: Callable[[], IO[bytes]]
    has_changed: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", redacted(self.name))

    @property
    def suffix(self) -> str:
        return PurePosixPath(_QUERY.sub(r"\1", self.name).lower().removesuffix(".gz").removesuffix(".gzip")).suffix

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Unpacked, if it is gzip."""
        with _failing(self.name), ExitStack() as stack:
            file = stack.enter_context(self.raw())
            is_packed = file.read(3) == b"\x1f\x8b\x08"
            file.seek(0)
            try:
                yield cast(IO[bytes], stack.enter_context(gzip.open(file))) if is_packed else file
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise UsageError(f"{self.name} is damaged or cut short ({error}). Copy or pack it again.") from None

    def blocks(self) -> Generator[str, None, None]:
        with self.open() as file:
            yield from text_blocks(file, self.name)


def find(place: Path | str) -> list[DataFile]:
    """In a fixed order, with numbers by value. Hidden files and folders are passed over."""
    if isinstance(place, str):
        return _at_url(place)
    root = next(folder for folder in (place, *place.parents) if folder.is_dir())
    if root != place and (os.path.lexists(place) or not _GLOB.search(str(place.relative_to(root)))):
        return [_local(place)]
    with reading(place):
        matches = [root] if root == place else list(root.glob(str(place.relative_to(root)).replace("**.", "**/*.")))
        paths = {path for match in matches for path in _walk(match) if not _is_hidden(path.relative_to(root).parts)}
    if not paths:
        raise UsageError(f"{place} {'has' if root == place else 'matches'} no file. Check the path.")
    return _sorted(map(_local, paths))


def root_of(place: Path | str) -> PurePath:
    """The folder that a place is, or that holds all that its glob can match."""
    fixed, *rest = _GLOB.split(str(place))
    return PurePath(fixed.rpartition("/")[0] if rest else fixed)


def _walk(path: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    if not path.is_dir():
        yield path
        return
    seen = set()
    for folder, inner, names in os.walk(path, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(folder))
        inner[:] = [name for name in inner if name[0] != "." and os.path.realpath(Path(folder, name)) not in seen]
        yield from (Path(folder, name) for name in names)


def _is_hidden(parts: Iterable[str]) -> bool:
    return any(part.startswith((".", "~$")) or part == "__MACOSX" for part in parts)


def _sorted(files: Iterable[DataFile]) -> list[DataFile]:
    return sorted(files, key=lambda file: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name), file.name))


def _local(path: Path) -> DataFile:
    def stamp() -> str:
        with reading(path):
            facts = path.stat()
        return f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"

    if (copy := copy_of(path)) is not None:
        return DataFile(str(path), copy.path.stat().st_size, copy.digest, lambda: copy.path.open("rb"))
    now = stamp()
    if not path.is_file():
        return _piped(path)
    return DataFile(str(path), path.stat().st_size, now, lambda: path.open("rb"), lambda: stamp() != now)


def _piped(path: Path) -> DataFile:
    with reading(path), path.open("rb") as file:
        return _copied(str(path), iter(partial(file.read, 2**20), b""))


def _downloaded(url: str, system: Any, path: str) -> DataFile:
    with system.open(path, "rb", block_size=0) if url.startswith("http") else system.open(path, "rb") as file:
        return _copied(url, iter(partial(file.read, 2**20), b""))


def _copied(name: str, chunks: Iterable[bytes]) -> DataFile:
    """For what cannot be read twice, or does not say whether it has changed."""
    digest = hashlib.sha256()
    with tempfile.NamedTemporaryFile(prefix="meshwright-", delete=False) as copy:
        atexit.register((path := Path(copy.name)).unlink, missing_ok=True)
        for chunk in chunks:
            digest.update(chunk)
            copy.write(chunk)
    return DataFile(name, path.stat().st_size, digest.hexdigest(), lambda: path.open("rb"))


def _at_url(url: str) -> list[DataFile]:
    scheme = url.partition("://")[0]
    if scheme in registry().names("storages"):
        folder, _, name = url.rpartition("/")
        with reaching(storage := open_storage(folder), name), reading(url):
            return [_copied(url, [storage.read(name)])]
    try:
        system, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError, TypeError) as error:
        raise UsageError(f"{url} cannot be opened ({summary(error)}).") from error
    with _failing(url):
        if scheme in ("http", "https"):  # They list no folders, and may not let a reader seek.
            return [_downloaded(url, system, root)]
        found = system.glob(root, detail=True) if _GLOB.search(root) else system.find(root, detail=True)
        files = []
        base = _GLOB.split(root)[0].rpartition("/")[0]
        for path, facts in found.items():
            if facts["type"] != "file" or (path != root and _is_hidden(path.removeprefix(base).split("/"))):
                continue
            name = url if path == root else f"{scheme}://{path}"
            if versions := [str(value) for key, value in sorted(facts.items()) if key.lower() in _VERSIONS]:
                stamp = " ".join([str(facts["size"]), *versions])
                files.append(DataFile(name, facts["size"], stamp, partial(system.open, path, "rb")))
            else:
                files.append(_downloaded(name, system, path))
    if not files:
        raise UsageError(f"The file {url} does not exist. Check the URL.")
    return _sorted(files)


@contextmanager
def _failing(name: str) -> Iterator[None]:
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
