"""Tracing: spans of the host's time, and a Chrome trace of them, which Perfetto and chrome://tracing open."""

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
# How far back from a damaged file's end the last complete event is looked for.
_TAIL_BYTES = 2**20


@contextmanager
def span(name: str, /, **arguments: Any) -> Iterator[None]:
    """Trace a stretch of the host's time, as a context or a decorator, in any thread.

    It does nothing unless a `Tracer` or a profiler is running.

    Args:
        name: The span's label in the trace.
        **arguments: Values that are shown beside it.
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
    """Tell the listeners of a finished span."""
    for listener in tuple(listeners):
        listener(name, start, end, arguments)


class Tracer:
    """Writes a Chrome trace of all spans, for as long as it is entered.

    The file is a complete JSON array after each write, and its times are the wall clock's, so a resumed run adds to it.

    Args:
        file: The trace to append to. Ranks may share one.
        seconds: The time between writes.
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
        self._clock_offset = time.time() - time.perf_counter()
        self._thread_names: dict[int, str] = {}
        self._add_metadata("process_name", 0, f"rank {self._rank}")
        self.flush()
        self._ended = threading.Event()
        self._writer = threading.Thread(target=self._flush_periodically, daemon=True)
        self._writer.start()
        listeners.append(self._add_span)
        return self

    def __exit__(self, *error: Any) -> None:
        listeners.remove(self._add_span)
        self._ended.set()
        self._writer.join()
        self.flush()

    def flush(self) -> None:
        """Append the spans that have ended to the file now."""
        with self._lock:
            events = self._events.copy()  # Other threads go on adding to it.
            if not events:
                return
            text = "".join(",\n" + json.dumps(event) for event in events).encode()
            self._file.touch()
            with self._file.open("r+b", buffering=0) as file:
                end = self._end_of_events(file)
                if end == 0:
                    text = _OPENING + text
                file.seek(end)
                file.write(text + _CLOSING)
                file.truncate()
            del self._events[: len(events)]

    def _add_span(self, name: str, start: float, end: float, arguments: dict[str, Any]) -> None:
        thread_id = threading.get_native_id()
        thread_name = threading.current_thread().name
        if self._thread_names.get(thread_id) != thread_name:
            self._thread_names[thread_id] = thread_name
            self._add_metadata("thread_name", thread_id, thread_name)
        event = {
            "ph": "X",
            "name": str(name),
            "pid": self._rank,
            "tid": thread_id,
            "ts": round(1e6 * (start + self._clock_offset)),
            "dur": round(1e6 * (end - start)),
            "args": {key: value if type(value) in (bool, int, str) else str(value) for key, value in arguments.items()},
        }
        self._events.append(event)

    def _add_metadata(self, key: str, thread_id: int, name: str) -> None:
        self._events.append({"ph": "M", "name": key, "pid": self._rank, "tid": thread_id, "args": {"name": name}})

    def _flush_periodically(self) -> None:
        while not self._ended.wait(self._seconds):
            with suppress(OSError):  # The last flush raises it.
                self.flush()

    def _end_of_events(self, file: BinaryIO) -> int:
        """The offset after the last complete event, also if a write was cut short."""
        size = file.seek(0, os.SEEK_END)
        if size == 0:
            return 0
        file.seek(0)
        if file.read(len(_OPENING)) != _OPENING:
            raise UsageError(f"{self._file} is no trace of Meshwright's, and is not overwritten. Name another file.")
        file.seek(size - len(_CLOSING))
        if file.read() == _CLOSING:
            return size - len(_CLOSING)
        tail_start = file.seek(max(0, size - _TAIL_BYTES))
        last_separator = tail_start + file.read().rfind(b",\n")
        return max(len(_OPENING), last_separator)
