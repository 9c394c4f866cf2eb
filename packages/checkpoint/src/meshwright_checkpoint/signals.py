"""Notes the signals that ask for a save. The handler does no more, since it may run in the middle of a step."""

import logging
import os
import signal
import threading
from typing import Any

STOPPING = ("SIGTERM", "SIGINT")
_NAMES = [name for name in (*STOPPING, "SIGUSR1") if hasattr(signal, name)]
_log = logging.getLogger("meshwright.checkpoint")
_installed: list["Signals"] = []


class Signals:
    def __init__(self, *, speaks: bool) -> None:
        self._received: list[str] = []
        self._former: dict[str, Any] = {}
        self._speaks = speaks
        self._interrupts = 0
        self._pid = os.getpid()
        if threading.current_thread() is not threading.main_thread():
            _log.warning("Only the main thread can handle signals, so none will lead to a save.")
            return
        for name in _NAMES:
            self._former[name] = signal.signal(getattr(signal, name), self._note)
        _installed.append(self)

    def take(self) -> list[str]:
        taken = self._received
        self._received = []
        return taken

    def close(self, *, passes_on: bool) -> None:
        """With `passes_on`, a request to stop that came after the last step goes to the former handler."""
        for name, handler in self._former.items():
            signal.signal(getattr(signal, name), signal.SIG_DFL if handler is None else handler)
        if self in _installed:
            _installed.remove(self)
        for name in self.take() if passes_on else ():
            if name in STOPPING:
                signal.raise_signal(getattr(signal, name))

    def _note(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:  # A child that was signalled before it could forget this handler.
            _forget()
            signal.raise_signal(number)
            return
        self._received.append(signal.Signals(number).name)
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
            if self._speaks:
                os.write(2, b"\nSaving at the end of this step. Press Ctrl-C again to stop at once.\n")


def _forget() -> None:
    """A forked child, such as a pool's, must still end when it is told to."""
    for signals in _installed[::-1]:
        signals.close(passes_on=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
