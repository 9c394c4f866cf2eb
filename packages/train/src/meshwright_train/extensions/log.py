"""The log: a line of JSON for each step."""

import io
import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from meshwright import MeshwrightError
from meshwright.options import Names
from meshwright_checkpoint.storage import open_storage, reason
from meshwright_train.extensions.base import Reader
from meshwright_train.remote_sync import BackgroundSync
from meshwright_train.triggers import When
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

_SECONDS_BETWEEN_UPLOADS = 5.0
# Also when an upload is waited for. GCS takes one write a second to a name.
_MIN_SECONDS_BETWEEN_UPLOADS = 1.0
_log = logging.getLogger("meshwright.train")
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


@dataclass(eq=False)
class Log(Reader):
    """Logs metrics as JSON Lines: `step`, and that step's numbers. One that is not finite is null.

    A resume cuts the file back to its step. A run that starts at step 1 keeps a former log under a numbered name.

    Args:
        file: Relative to the manager's `out`. At a URL, the lines also stay in memory.
        keys: The names that are logged. By default, all.
        trigger: The steps that are logged. The last one always is.
        in_snapshot: Whether snapshots hold the lines too, for a resume on another machine. They then stay in memory.
    """

    name = "log"
    file: str = "log.jsonl"
    _: KW_ONLY
    keys: Names | None = None
    trigger: When = 1
    in_snapshot: bool = False

    def __post_init__(self) -> None:
        #: The lines so far, if they stay in memory.
        self._content = b""
        self._manager: Manager | None = None

    def initialize(self, manager: "Manager") -> None:
        super().initialize(manager)
        self._manager = manager
        self.place = manager.place(self.file)
        self._sync: BackgroundSync | None = None
        resumed_steps = manager.written_steps if manager.step else None
        if manager.unfinished is not None and self.name in manager.unfinished[0]:  # It will not read this step again.
            resumed_steps = manager.step
        with self._explaining_errors():
            if isinstance(self.place, Path):
                self._file = self._open_local(self.place, resumed_steps)
            else:
                self._open_remote(resumed_steps)

    def read(self, values: Values) -> None:
        self.write({"step": values.step} | self.chosen(values))

    def write(self, fields: dict[str, Any]) -> None:
        """Add a line.

        Args:
            fields: JSON values, with the "step".
        """
        line = _encode_line(fields)
        if self.in_snapshot or self._sync is not None:
            self._content += line
        if self._sync is not None:
            self._sync.notify()
            return
        try:
            while line:  # An unbuffered file may take only a part.
                written = self._file.write(line)
                line = line[written:]
        except OSError as error:
            raise self._write_error(error) from error

    def lines(self, start: int = 0) -> Iterator[bytes]:
        """Iterate over the lines that it has written.

        Args:
            start: The offset of the first, in bytes.
        """
        with io.BytesIO(self._content) if self._sync is not None else self.place.open("rb") as file:
            file.seek(start)
            yield from file

    def flush(self, manager: "Manager") -> None:
        """A snapshot must not be ahead of the log, or a resume would leave a gap in it."""
        super().flush(manager)
        if self._sync is not None and not self.in_snapshot:
            self._sync.flush()

    def finalize(self, manager: "Manager") -> None:
        try:
            super().flush(manager)
        finally:
            with self._explaining_errors():
                if self._sync is None:
                    self._file.close()
                else:
                    self._sync.close()
                    self._upload()

    def state_dict(self) -> dict[str, Any]:
        if not self.in_snapshot:
            return {}
        if self._manager is not None:
            self.flush(self._manager)
        return {"lines": self._content}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._content = state.get("lines", b"") if self.in_snapshot else b""

    def _open_local(self, path: Path, resumed_steps: int | None) -> BinaryIO:
        path.parent.mkdir(parents=True, exist_ok=True)
        if resumed_steps is None and path.exists() and path.stat().st_size:
            taken = {sibling.name for sibling in path.parent.iterdir()}
            path.rename(path.with_name(_backup_name(path.name, taken)))
        last_step = resumed_steps or 0
        if self._content:
            self._content = _lines_up_to(self._content, last_step)
            open_storage(path.parent).write(path.name, [self._content])
        path.touch()
        with path.open("r+b") as file:
            file.truncate(_bytes_up_to(file, last_step))
        if self.in_snapshot:
            self._content = path.read_bytes()
        return path.open("ab", buffering=0)

    def _open_remote(self, resumed_steps: int | None) -> None:
        """Such storage cannot append, so the whole log is written anew, in the background."""
        folder, _, self._remote_name = self.place.rpartition("/")
        self._storage = open_storage(folder)
        try:
            previous = self._content or self._storage.read(self._remote_name)
        except FileNotFoundError:
            previous = b""
        if resumed_steps is None and previous:
            taken = set(self._storage.sizes())
            self._storage.write(_backup_name(self._remote_name, taken), [previous])
        self._content = _lines_up_to(previous, resumed_steps or 0)
        self._uploaded: bytes | None = None
        self._next_upload_time = 0.0
        self._upload()
        self._sync = BackgroundSync("The log", self._upload, _SECONDS_BETWEEN_UPLOADS)

    def _upload(self) -> None:
        if self._content == self._uploaded:
            return
        time.sleep(max(0.0, self._next_upload_time - time.monotonic()))
        content = self._content
        try:
            self._storage.write(self._remote_name, [content])
        finally:
            self._next_upload_time = time.monotonic() + _MIN_SECONDS_BETWEEN_UPLOADS
        self._uploaded = content

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except MeshwrightError:
            raise
        except Exception as error:  # Each file system of fsspec has errors of its own.
            raise self._write_error(error) from error

    def _write_error(self, error: Exception) -> MeshwrightError:
        return MeshwrightError(f"{self.place} cannot be written: {reason(error)}.")


def _encode_line(values: dict[str, Any]) -> bytes:
    try:
        text = _encode(values)
    except ValueError:
        not_finite = [name for name, value in values.items() if type(value) is float and not math.isfinite(value)]
        text = _encode(values | dict.fromkeys(not_finite))
    return f"{text}\n".encode()


def _backup_name(name: str, taken: set[str]) -> str:
    """The first free numbered name for a former log, which the user is told."""
    number = 1
    while f"{name}.{number}" in taken:
        number += 1
    backup = f"{name}.{number}"
    _log.warning("This run starts at step 1, so the former log is now %s.", backup)
    return backup


def _lines_up_to(content: bytes, last_step: int) -> bytes:
    return content[: _bytes_up_to(io.BytesIO(content), last_step)]


def _bytes_up_to(file: BinaryIO, last_step: int) -> int:
    """The length of the complete lines up to that step."""
    length = 0
    for line in file:
        try:
            if not line.endswith(b"\n") or json.loads(line)["step"] > last_step:
                break
        except (ValueError, KeyError, TypeError):
            break
        length += len(line)
    return length
