"""Copies what a run writes on its own host to `out` or to a tracker, in the background."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from meshwright import Plan, Run
from meshwright.files.atomic import atomic_file
from meshwright.files.cache import RECORD
from meshwright.interfaces import Storage
from meshwright.redaction import redacted
from meshwright.runtime.heartbeats import COMPILE_CACHE
from meshwright_checkpoint.storage import open_storage, reaching, reason

_CHUNK_BYTES = 2**24
_CACHE_FOLDER = "compile-cache"
#: Lists the files that we have put into the copy of the compile cache.
_CACHE_RECORD = f"{_CACHE_FOLDER}/{RECORD}"
_log = logging.getLogger("meshwright.train")


class BackgroundSync:
    """Calls `copy` on a thread after each `notify`. Changes that come meanwhile are taken by one more call.

    Args:
        subject: What is copied, as the start of a sentence.
        copy: Does the copying. A failure is logged once, until it has worked again.
        min_interval: The least seconds between two copies that nobody waits for. The pause is also never shorter than
            the last copy took.
    """

    def __init__(self, subject: str, copy: Callable[[], None], min_interval: float = 0.0) -> None:
        self._subject = subject
        self._copy = copy
        self._min_interval = min_interval
        #: Why the last copy failed, if it did.
        self.error: Exception | None = None
        self._is_changed = threading.Event()
        self._is_awaited = threading.Event()
        self._is_closed = False
        self._waiters: SimpleQueue[threading.Event] = SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def notify(self) -> None:
        """Say that there is something new to copy."""
        self._is_changed.set()

    def flush(self, timeout: float | None = None, *, is_last: bool = False) -> bool:
        """Copy now, and wait for at most `timeout` seconds. Returns whether that copy has succeeded."""
        done = threading.Event()
        self._waiters.put(done)
        self._is_closed = is_last
        self._is_awaited.set()
        self._is_changed.set()
        return done.wait(timeout) and self.error is None

    def close(self, timeout: float | None = None) -> bool:
        """As `flush`, and no copy follows."""
        return self.flush(timeout, is_last=True)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._is_changed.wait()
            self._is_changed.clear()
            self._is_awaited.clear()
            is_last = self._is_closed
            waiters = [self._waiters.get() for _ in range(self._waiters.qsize())]
            start = time.monotonic()
            self._try_copy()
            for done in waiters:
                done.set()
            self._is_awaited.wait(max(self._min_interval, time.monotonic() - start))

    def _try_copy(self) -> None:
        try:
            self._copy()
            self.error = None
        except Exception as error:  # Training goes on, and the next copy may get through.
            if self.error is None:
                _log.warning("%s could not be copied: %s.", self._subject, redacted_reason(error))
            self.error = error


def redacted_reason(error: BaseException) -> str:
    """An error's reason, without the password of a URL in it."""
    return redacted(reason(error))


def upload(file: Path, storage: Storage, name: str) -> None:
    """Copy a local file to `name` in the storage, a chunk at a time."""
    with file.open("rb") as source:
        chunks = iter(partial(source.read, _CHUNK_BYTES), b"")
        storage.write(name, chunks)


@contextmanager
def compile_cache(plan: Plan, run: Run) -> Iterator[Callable[[], None]]:
    """Share JAX's compile cache, which only the first process writes, with every host of the next start.

    It travels by way of `out`. The copy there is removed when the run has finished.

    Yields:
        What to call when more may have been compiled.
    """
    if not (run.framework == "jax" and COMPILE_CACHE in os.environ and plan.executor.is_remote and plan.out):
        yield lambda: None
        return
    cache = _RemoteCompileCache(Path(os.environ[COMPILE_CACHE]), open_storage(plan.out))
    cache.download()
    if run.rank:
        yield lambda: None
        return
    sync = BackgroundSync("JAX's compile cache", cache.upload, min_interval=1.0)
    try:
        yield sync.notify
    finally:
        sync.close()
    cache.delete()


class _RemoteCompileCache:
    """The copy in `storage` of the local cache `folder`. It touches only the files that its record lists."""

    def __init__(self, folder: Path, storage: Storage) -> None:
        self._folder = folder
        self._storage = storage
        self._recorded_names: set[str] = set()
        self._uploaded_sizes: dict[str, int] = {}

    def download(self) -> None:
        with reaching(self._storage):
            sizes = self._storage.sizes(_CACHE_FOLDER)
            if _CACHE_RECORD in sizes:
                self._recorded_names = set(json.loads(self._storage.read(_CACHE_RECORD)))
            self._uploaded_sizes = {name: size for name, size in sizes.items() if name in self._recorded_names}
            for name in self._uploaded_sizes:
                file = self._folder / Path(name).name
                if not file.exists():
                    with atomic_file(file) as scratch:  # Other workers may do the same.
                        scratch.write_bytes(self._storage.read(name))

    def upload(self) -> None:
        files = {f"{_CACHE_FOLDER}/{file.name}": file for file in self._folder.glob("*-cache")}
        if files.keys() - self._recorded_names:  # First, so that a kill leaves no file of ours off the record.
            names = self._recorded_names | files.keys()
            self._storage.write(_CACHE_RECORD, [json.dumps(sorted(names)).encode()])
            self._recorded_names = names
        for name, file in files.items():
            size = file.stat().st_size
            if self._uploaded_sizes.get(name) != size:
                upload(file, self._storage, name)
                self._uploaded_sizes[name] = size

    def delete(self) -> None:
        if not self._recorded_names:
            return
        with reaching(self._storage):
            for name in (*self._uploaded_sizes, _CACHE_RECORD):
                self._storage.delete(name)
