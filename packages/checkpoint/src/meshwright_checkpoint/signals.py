"""Records the signals that ask for a save. The handler does no more, since it may run in the middle of a step."""

import logging
import os
import signal
import threading
from typing import Any

STOP_SIGNALS = ("SIGTERM", "SIGINT")
_HANDLED_SIGNALS = [name for name in (*STOP_SIGNALS, "SIGUSR1") if hasattr(signal, name)]
_log = logging.getLogger("meshwright.checkpoint")
_installed: list["SignalRecorder"] = []


class SignalRecorder:
    """Installs signal handlers until `close`. With `verbose`, it tells the user what Ctrl-C will do."""

    def __init__(self, *, verbose: bool) -> None:
        self._received: list[str] = []
        self._previous_handlers: dict[str, Any] = {}
        self._verbose = verbose
        self._interrupt_count = 0
        self._pid = os.getpid()
        if threading.current_thread() is not threading.main_thread():
            _log.warning("Only the main thread can handle signals, so none will lead to a save.")
            return
        for name in _HANDLED_SIGNALS:
            self._previous_handlers[name] = signal.signal(getattr(signal, name), self._record)
        _installed.append(self)

    def take(self) -> list[str]:
        """The names of the signals that have arrived since the last call."""
        received = self._received
        self._received = []
        return received

    def close(self, *, forward_pending: bool) -> None:
        """Put the previous handlers back. With `forward_pending`, they get a stop that came after the last step."""
        for name, handler in self._previous_handlers.items():
            signal.signal(getattr(signal, name), signal.SIG_DFL if handler is None else handler)
        if self in _installed:
            _installed.remove(self)
        if not forward_pending:
            return
        for name in self.take():
            if name in STOP_SIGNALS:
                signal.raise_signal(getattr(signal, name))

    def _record(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:  # A forked child was signalled before it could remove this handler.
            _uninstall_all()
            signal.raise_signal(number)
            return
        self._received.append(signal.Signals(number).name)
        if number == signal.SIGINT:
            self._interrupt_count += 1
            if self._interrupt_count > 1:
                raise KeyboardInterrupt
            if self._verbose:
                os.write(2, b"\nSaving at the end of this step. Press Ctrl-C again to stop at once.\n")


def _uninstall_all() -> None:
    """A forked child, such as a pool's, must still end when it is told to."""
    for recorder in _installed[::-1]:
        recorder.close(forward_pending=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_uninstall_all)
