"""What a process knows of a folder, for all of its stores, and the save that may still be running there."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from meshwright.interfaces import Storage
from meshwright.runtime.heartbeats import unhurried


class Background:
    """A save on a thread. If nobody has asked for its outcome when Python exits, it sets the exit status."""

    def __init__(self, save: Callable[[], None], hurry: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._hurry = hurry
        self.is_done = threading.Event()
        try:
            threading.Thread(target=self._run, args=(save,), daemon=True).start()
        except RuntimeError:  # There is no memory left for a thread's stack.
            self._run(save)
        atexit.register(self._at_exit)

    def result(self) -> None:
        self.is_done.wait()
        atexit.unregister(self._at_exit)
        if self._error is not None:
            raise self._error

    def _run(self, save: Callable[[], None]) -> None:
        try:
            save()
        except BaseException as error:
            self._error = error
        self.is_done.set()

    def _at_exit(self) -> None:
        if hasattr(sys, "last_value"):  # An exception ends this process, so its peers may never finish.
            self._hurry()
        self.is_done.wait()
        if self._error is not None:
            print(f"Error: {self._error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)


@dataclass
class History:
    """`run` is set once this process has restored or saved there."""

    run: str | None = None
    damaged: set[int] = field(default_factory=set)
    pending: Background | None = None

    def wait(self, *, only_if_done: bool = False) -> None:
        """Raise the error of a background save, once."""
        if (pending := self.pending) is not None and (not only_if_done or pending.is_done.is_set()):
            with unhurried():
                pending.is_done.wait()
            self.pending = None
            pending.result()


_histories: dict[str, History] = {}


def history_of(storage: Storage) -> History:
    return _histories.setdefault(storage.location, History())
