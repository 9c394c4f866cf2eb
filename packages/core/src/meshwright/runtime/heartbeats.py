"""What a worker and the executor that supervises it know of each other. Without one, none of it has any effect."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = [
    "ATTEMPT",
    "COMPILE_CACHE",
    "RUN",
    "Regrouping",
    "heartbeat",
    "heartbeat_state",
    "is_supervised",
    "unhurried",
]

#: Variables of a supervised worker: the same in all starts of one call, and which start this is, from 0.
RUN, ATTEMPT = "MESHWRIGHT_RUN", "MESHWRIGHT_ATTEMPT"
#: JAX's compile cache, if it is the executor that has set one aside for this run.
COMPILE_CACHE = "MESHWRIGHT_COMPILE_CACHE"


class Regrouping(BaseException):
    """Ends a worker whose step is saved, so that a larger group can go on. No `except Exception` should stop it."""


class HeartbeatState:
    def __init__(self) -> None:
        self.beats = 0
        self.is_watched = False
        self.has_saved = False
        #: One for each `unhurried` block that any thread is in.
        self.excuses: list[None] = []
        #: Whether the group is smaller than planned, which all its workers know alike, and whether it could now grow.
        self.is_short, self.can_grow = False, threading.Event()


heartbeat_state = HeartbeatState()


def heartbeat() -> None:
    """Say that the work goes on. From the first call, `executor.hang_seconds` without one count as a hang."""
    heartbeat_state.beats = heartbeat_state.beats + 1
    heartbeat_state.is_watched = True


@contextmanager
def unhurried() -> Iterator[None]:
    """Around what may take any time without a heartbeat."""
    heartbeat_state.excuses.append(None)
    try:
        yield
    finally:
        heartbeat_state.excuses.pop()


def is_supervised() -> bool:
    return RUN in os.environ
