"""Spans of the host's time, and a file of them that Perfetto and chrome://tracing open."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from filelock import FileLock

from meshwright import UsageError
from meshwright.runtime.process_group import current_group

#: Each is told a finished span's name, its start and end by `time.perf_counter`, and its arguments.
listeners: list[Callable[[str, float, float, dict[str, Any]], None]] = []
#: Each marks a span for a framework's profiler.
annotators: list[Callable[[str], AbstractContextManager[Any]]] = []
_OPENING = b'[\n{"ph": "M", "name": "meshwright", "pid": 0}'
_CLOSING = b"\n]\n"
_TAIL = 2**20


@contextmanager
def span(name: str, /, **arguments: Any) -> Iterator[None]:
    """Marks a stretch of the host's time, as a context or a decorator, in any thread.

    It does nothing unless a `Tracer` or a profiler is running. The arguments are shown beside it.
    """
    with ExitStack() as stack:
        for annotate in annotators:
            stack.enter_context(annotate(name))
        start = time.perf_counter()
        try:
            yield
        finally:
            record(name, start, time.perf_counter(), arguments)


def record(name: str, start: float, end: float, arguments: dict[str, Any]) -> None:
    for listener in tuple(listeners):
        listener(name, start, end, arguments)


class Tracer:
    """While it is entered, it appends all spans to `file`, every so many `seconds`. Ranks may share one file.

    The file is a whole JSON array after each write, and its times are the wall clock's, so a resumed run adds to it.
    """

    def __init__(self, file: str | os.PathLike[str], *, seconds: float = 1.0) -> None:
        if not seconds > 0:
            raise UsageError(f"seconds must be a positive number, not {seconds!r}.")
        self._file = Path(file)
        self._seconds = seconds
        self._events: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self._file.with_name(f".{self._file.name}.lock"))
        self._rank = current_group().rank
        self._offset = time.time() - time.perf_counter()
        self._threads: dict[int, str] = {}
        self._name("process_name", 0, f"rank {self._rank}")
        self.flush()
        self._ended = threading.Event()
        self._writer = threading.Thread(target=self._write_often, daemon=True)
        self._writer.start()
        listeners.append(self._note)
        return self

    def __exit__(self, *error: Any) -> None:
        listeners.remove(self._note)
        self._ended.set()
        self._writer.join()
        self.flush()

    def flush(self) -> None:
        """Append the spans that have ended to the file now."""
        with self._lock:
            if not (events := self._events[:]):
                return
            text = "".join(",\n" + json.dumps(event) for event in events).encode()
            self._file.touch()
            with self._file.open("r+b", buffering=0) as file:
                end = self._end_of_events(file)
                file.seek(end)
                file.write(_OPENING * (not end) + text + _CLOSING)
                file.truncate()
            del self._events[: len(events)]

    def _note(self, name: str, start: float, end: float, arguments: dict[str, Any]) -> None:
        thread = threading.current_thread()
        if self._threads.get(number := threading.get_native_id()) != thread.name:
            self._threads[number] = thread.name
            self._name("thread_name", number, thread.name)
        times = {"ts": round(1e6 * (start + self._offset)), "dur": round(1e6 * (end - start))}
        shown = {key: x if type(x) in (bool, int, str) else str(x) for key, x in arguments.items()}
        self._events.append({"ph": "X", "name": str(name), "pid": self._rank, "tid": number, **times, "args": shown})

    def _name(self, what: str, thread: int, name: str) -> None:
        self._events.append({"ph": "M", "name": what, "pid": self._rank, "tid": thread, "args": {"name": name}})

    def _write_often(self) -> None:
        while not self._ended.wait(self._seconds):
            with suppress(OSError):  # The last flush raises it.
                self.flush()

    def _end_of_events(self, file: BinaryIO) -> int:
        """After the last whole one, also if a write was cut short."""
        if not (size := file.seek(0, os.SEEK_END)):
            return 0
        file.seek(0)
        if file.read(len(_OPENING)) != _OPENING:
            raise UsageError(f"{self._file} is no trace of Meshwright's, and is not overwritten. Name another file.")
        file.seek(size - len(_CLOSING))
        if file.read() == _CLOSING:
            return size - len(_CLOSING)
        start = file.seek(max(0, size - _TAIL))
        return max(len(_OPENING), start + file.read().rfind(b",\n"))
