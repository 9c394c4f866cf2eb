"""The log: a line of JSON for each step."""

import io
import itertools
import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from meshwright import MeshwrightError
from meshwright.options import Names
from meshwright_checkpoint.storage import open_storage, reason
from meshwright_train.extensions.base import Reader
from meshwright_train.remote_sync import Mirror
from meshwright_train.triggers import When
from meshwright_train.values import Values

# Seconds between two uploads: as a rule, and at the least. GCS takes one write a second to a name.
_USUAL_PAUSE = 5.0
_LEAST_PAUSE = 1.0
_log = logging.getLogger("meshwright.train")
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


@dataclass(eq=False)
class Log(Reader):
    """Writes `step` and that step's numbers, or only its `keys`. One that is not finite is null.

    A resume cuts the file back to its step. A fresh start keeps a former log under a numbered name. `in_snapshot`
    puts the lines into snapshots too, for a resume on another machine. Then, or at a URL, they stay in memory.
    """

    name = "log"
    file: str = "log.jsonl"
    _: KW_ONLY
    keys: Names | None = None
    trigger: When = 1
    in_snapshot: bool = False

    def __post_init__(self) -> None:
        self._kept = b""
        self._manager: Any = None

    def initialize(self, manager: Any) -> None:
        super().initialize(manager)
        self._manager, self.place = manager, manager.place(self.file)
        self._mirror: Mirror | None = None
        with self._writing():
            if isinstance(self.place, Path):
                self.place.parent.mkdir(parents=True, exist_ok=True)
                self._file: BinaryIO = self._open(self.place, manager.written_steps if manager.step else None)
            else:
                self._open_remote(manager.written_steps if manager.step else None)

    def read(self, values: Values) -> None:
        line = as_line({"step": values.step} | self.chosen(values))
        if self.in_snapshot or self._mirror is not None:
            self._kept += line
        if self._mirror is not None:
            self._mirror.changed()
            return
        try:
            while line := line[self._file.write(line) :]:
                pass
        except OSError as error:
            raise self._failure(error) from error

    def lines(self, start: int = 0) -> Iterator[bytes]:
        """What it has written, from that offset in bytes."""
        with io.BytesIO(self._kept) if self._mirror is not None else self.place.open("rb") as file:
            file.seek(start)
            yield from file

    def flush(self, manager: Any) -> None:
        """A snapshot must not be ahead of the log, or a resume would leave a gap in it."""
        super().flush(manager)
        if self._mirror is not None and not self.in_snapshot:
            self._mirror.flush()

    def finalize(self, manager: Any) -> None:
        try:
            super().flush(manager)
        finally:
            with self._writing():
                if self._mirror is None:
                    self._file.close()
                else:
                    self._mirror.close()
                    self._upload()

    def state_dict(self) -> dict[str, Any]:
        if self.in_snapshot and self._manager is not None:
            self.flush(self._manager)
        return {"lines": self._kept} if self.in_snapshot else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept = state.get("lines", b"") if self.in_snapshot else b""

    def _open(self, path: Path, steps: int | None) -> BinaryIO:
        if steps is None and path.exists() and path.stat().st_size:
            path.rename(path.with_name(self._spare_name(path.name, {each.name for each in path.parent.iterdir()})))
        if self._kept:
            self._kept = self._kept[: _length(io.BytesIO(self._kept), steps or 0)]
            open_storage(path.parent).write(path.name, [self._kept])
        path.touch()
        with path.open("r+b") as file:
            file.truncate(_length(file, steps or 0))
        if self.in_snapshot:
            self._kept = path.read_bytes()
        return path.open("ab", buffering=0)

    def _open_remote(self, steps: int | None) -> None:
        """Such storage cannot append, so the log is written anew, in the background."""
        folder, _, self._name = self.place.rpartition("/")
        self._files = open_storage(folder)
        try:
            former = self._kept or self._files.read(self._name)
        except FileNotFoundError:
            former = b""
        if steps is None and former:
            self._files.write(self._spare_name(self._name, set(self._files.sizes())), [former])
        self._kept = former[: _length(io.BytesIO(former), steps or 0)]
        self._uploaded: bytes | None = None
        self._next_upload = 0.0
        self._upload()
        self._mirror = Mirror("The log", self._upload, _USUAL_PAUSE)

    def _upload(self) -> None:
        if self._kept == self._uploaded:
            return
        time.sleep(max(0.0, self._next_upload - time.monotonic()))
        lines = self._kept
        try:
            self._files.write(self._name, [lines])
        finally:
            self._next_upload = time.monotonic() + _LEAST_PAUSE
        self._uploaded = lines

    def _spare_name(self, name: str, taken: set[str]) -> str:
        spare = next(each for n in itertools.count(1) if (each := f"{name}.{n}") not in taken)
        _log.warning("This run starts at step 1, so the former log is now %s.", spare)
        return spare

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except MeshwrightError:
            raise
        except Exception as error:  # Each file system of fsspec has errors of its own.
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> MeshwrightError:
        return MeshwrightError(f"{self.place} cannot be written: {reason(error)}.")


def as_line(values: dict[str, Any]) -> bytes:
    try:
        text = _encode(values)
    except ValueError:
        text = _encode({k: None if type(x) is float and not math.isfinite(x) else x for k, x in values.items()})
    return f"{text}\n".encode()


def _length(file: BinaryIO, steps: int) -> int:
    """Of the whole lines up to that step."""
    length = 0
    for line in file:
        try:
            if not line.endswith(b"\n") or json.loads(line)["step"] > steps:
                break
        except (ValueError, KeyError, TypeError):
            break
        length += len(line)
    return length
