"""Heartbeats, and what else a worker shares with the executor that supervises it. Without one, nothing has effect."""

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

#: The environment variable of a supervised worker that is the same in all restarts of one call.
RUN = "MESHWRIGHT_RUN"
#: The environment variable that says which start of that call this is, from 0.
ATTEMPT = "MESHWRIGHT_ATTEMPT"
#: The environment variable with JAX's compile cache, if it is the executor that has set one aside for this run.
COMPILE_CACHE = "MESHWRIGHT_COMPILE_CACHE"


class Regrouping(BaseException):
    """Ends a worker whose step is saved, so that a larger group can resume. No `except Exception` should stop it."""


class HeartbeatState:
    def __init__(self) -> None:
        self.beats = 0
        #: Whether a long silence counts as a hang.
        self.is_watched = False
        #: Whether this worker has saved a checkpoint.
        self.has_saved = False
        #: One item for each `unhurried` block that any thread is in.
        self.unhurried_blocks: list[None] = []
        #: Whether the group is smaller than planned, which all its workers know alike.
        self.is_short = False
        #: Set when such a group could now grow.
        self.can_grow = threading.Event()


#: This worker's count of heartbeats, and the other state that its executor reads and sets.
heartbeat_state = HeartbeatState()


def heartbeat() -> None:
    """Tell the executor that this worker makes progress.

    From the first call, `executor.hang_seconds` without one count as a hang.
    """
    heartbeat_state.beats += 1
    heartbeat_state.is_watched = True


@contextmanager
def unhurried() -> Iterator[None]:
    """A context that suspends hang detection, for work that may take any time without a heartbeat."""
    heartbeat_state.unhurried_blocks.append(None)
    try:
        yield
    finally:
        heartbeat_state.unhurried_blocks.pop()


def is_supervised() -> bool:
    """Whether this process is a worker that one of Meshwright's executors started and supervises."""
    return RUN in os.environ
