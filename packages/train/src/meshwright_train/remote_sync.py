"""Keeps elsewhere, in `out` or at a tracker, what a run writes on its own host."""

import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from meshwright import Plan, Run
from meshwright.files.cache import RECORD
from meshwright.interfaces import Storage
from meshwright.redaction import redacted
from meshwright.runtime.heartbeats import COMPILE_CACHE
from meshwright_checkpoint.storage import open_storage, reaching, reason

_CHUNK = 2**24
_CACHE = "compile-cache"
#: Lists the files that we have put into the copy of the compile cache.
_WRITTEN = f"{_CACHE}/{RECORD}"
_log = logging.getLogger("meshwright.train")


class Mirror:
    """Calls `copy` in the background after each `changed`. Changes that come meanwhile are taken by one more call.

    Args:
        what: is copied, as the start of a sentence.
        copy: may fail, which is said once until it has worked again.
        pause: the least seconds between two copies that nobody waits for. It is never less than the last one took.
    """

    def __init__(self, what: str, copy: Callable[[], None], pause: float = 0.0) -> None:
        self._what = what
        self._copy = copy
        self._pause = pause
        #: Why the last copy failed, if it did.
        self.error: Exception | None = None
        self._is_changed = threading.Event()
        self._is_awaited = threading.Event()
        self._is_closed = False
        self._waiting: SimpleQueue[threading.Event] = SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def changed(self) -> None:
        self._is_changed.set()

    def flush(self, seconds: float | None = None, *, is_last: bool = False) -> bool:
        """Copy now, and wait for at most `seconds`. Returns whether that copy has got through."""
        done = threading.Event()
        self._waiting.put(done)
        self._is_closed = is_last
        self._is_awaited.set()
        self._is_changed.set()
        return done.wait(seconds) and self.error is None

    def close(self, seconds: float | None = None) -> bool:
        """As `flush`, and no copy follows."""
        return self.flush(seconds, is_last=True)

    def _run(self) -> None:
        is_last = False
        while not is_last and self._is_changed.wait():
            self._is_changed.clear()
            self._is_awaited.clear()
            is_last = self._is_closed
            waiting = [self._waiting.get() for _ in range(self._waiting.qsize())]
            began = time.monotonic()
            self._try()
            for done in waiting:
                done.set()
            self._is_awaited.wait(max(self._pause, time.monotonic() - began))

    def _try(self) -> None:
        try:
            self._copy()
            self.error = None
        except Exception as error:  # Training goes on, and the next copy may get through.
            if self.error is None:
                _log.warning("%s could not be copied: %s.", self._what, told(error))
            self.error = error


def told(error: BaseException) -> str:
    """Its reason, without the password of a URL in it."""
    return redacted(reason(error))


def upload(file: Path, storage: Storage, name: str) -> None:
    with file.open("rb") as source:
        storage.write(name, iter(partial(source.read, _CHUNK), b""))


@contextmanager
def compile_cache(plan: Plan, run: Run) -> Iterator[Callable[[], None]]:
    """JAX writes its cache in the first process only. By way of `out`, it reaches every host of the next start.

    It gives what to call when more may have been compiled. The copy is removed when the run has finished.
    """
    if not (run.framework == "jax" and COMPILE_CACHE in os.environ and plan.executor.is_remote and plan.out):
        yield lambda: None
        return
    folder = Path(os.environ[COMPILE_CACHE])
    storage = open_storage(plan.out)
    with reaching(storage):
        sizes = storage.sizes(_CACHE)
        written = set(json.loads(storage.read(_WRITTEN))) if _WRITTEN in sizes else set()
        kept = {name: size for name, size in sizes.items() if name in written}
        for name in kept:
            if not (file := folder / Path(name).name).exists():
                _fetch(storage, name, file)
    if run.rank:
        yield lambda: None
        return

    def copy() -> None:
        files = {f"{_CACHE}/{file.name}": file for file in folder.glob("*-cache")}
        if files.keys() - written:  # First, so that a kill leaves no file of ours off the record.
            storage.write(_WRITTEN, [json.dumps(sorted(written | files.keys())).encode()])
            written.update(files)
        for name, file in files.items():
            if kept.get(name) != (size := file.stat().st_size):
                upload(file, storage, name)
                kept[name] = size

    mirror = Mirror("JAX's compile cache", copy, pause=1.0)
    try:
        yield mirror.changed
    finally:
        mirror.close()
    with reaching(storage):
        for name in (*kept, _WRITTEN) if written else ():
            storage.delete(name)


def _fetch(storage: Storage, name: str, file: Path) -> None:
    """In one step, since other workers may do the same."""
    file.parent.mkdir(parents=True, exist_ok=True)
    (scratch := file.with_name(f"{secrets.token_hex(8)}.tmp")).write_bytes(storage.read(name))
    scratch.replace(file)
