"""What a process knows of a folder, shared by all its stores, and the background save that may be running there."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from meshwright.interfaces import Storage
from meshwright.runtime.heartbeats import unhurried


class BackgroundSave:
    """An asynchronous save on a thread. If nobody has asked for its result when Python exits, it sets the status."""

    def __init__(self, save: Callable[[], None], shorten_timeout: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._shorten_timeout = shorten_timeout
        self.done = threading.Event()
        try:
            threading.Thread(target=self._run, args=(save,), daemon=True).start()
        except RuntimeError:  # There is no memory left for a thread's stack.
            self._run(save)
        atexit.register(self._at_exit)

    def result(self) -> None:
        """Wait for the save, and raise its error."""
        self.done.wait()
        atexit.unregister(self._at_exit)
        if self._error is not None:
            raise self._error

    def _run(self, save: Callable[[], None]) -> None:
        try:
            save()
        except BaseException as error:
            self._error = error
        self.done.set()

    def _at_exit(self) -> None:
        if hasattr(sys, "last_value"):  # An exception ends this process, so the other ranks may never finish.
            self._shorten_timeout()
        self.done.wait()
        if self._error is not None:
            print(f"Error: {self._error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)


@dataclass
class History:
    """What this process has learnt of one checkpoint folder.

    Attributes:
        run_id: The manifests' `run`. It is set once this process has restored or saved there.
        damaged_steps: The steps that it has found to be damaged.
        pending_save: The background save whose result nobody has asked for yet.
    """

    run_id: str | None = None
    damaged_steps: set[int] = field(default_factory=set)
    pending_save: BackgroundSave | None = None

    def wait(self, *, only_if_done: bool = False) -> None:
        """Wait for the background save, and raise its error, once. With `only_if_done`, it never blocks."""
        pending_save = self.pending_save
        if pending_save is None or (only_if_done and not pending_save.done.is_set()):
            return
        with unhurried():
            pending_save.done.wait()
        self.pending_save = None
        pending_save.result()


_histories: dict[str, History] = {}


def history_of(storage: Storage) -> History:
    return _histories.setdefault(storage.location, History())
