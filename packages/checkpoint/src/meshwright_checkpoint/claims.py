"""Keeps two live processes from saving into one folder. A dead one's claim ends by itself."""

import json
import logging
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from meshwright import UsageError
from meshwright.interfaces import Storage
from meshwright.runtime.heartbeats import ATTEMPT, RUN
from meshwright_checkpoint.errors import SaveError
from meshwright_checkpoint.storage import reason

__all__ = ["Claim"]

_LEASE = ".lease.json"
_OWNER = ".lease-owner"
# Seconds between a lease's renewals, and without one until it has ended.
RENEWAL = 4.0
EXPIRY = 20.0
_LOCK_LINGERS = 300.0
_log = logging.getLogger("meshwright.checkpoint")


@dataclass
class _Hold:
    release: Callable[[], None]
    is_ours: Callable[[], bool]
    claims: int = 0


# The stores of one process share a hold, since a notebook makes new ones freely.
_holds: dict[str, _Hold] = {}
# Holders who have let one lease run out. Their others need no waiting for.
_ended: set[tuple[str, int]] = set()
_PROCESS = secrets.token_hex(8)


class Claim:
    """Lasts until `release` is called, nothing refers to it, or the process ends."""

    def __init__(self, storage: Storage) -> None:
        location = storage.location
        try:
            self._hold = _holds[location] = _holds.get(location) or _take_patiently(storage)
        except BlockingIOError:
            raise UsageError(f"Another run is using {location}. Wait for it, or use another folder.") from None
        except Exception as error:
            raise UsageError(f"{location} cannot be written: {reason(error)}. Use another folder.") from error
        self._hold.claims += 1
        self.release = weakref.finalize(self, _leave, location, self._hold, os.getpid())

    def confirm(self) -> None:
        """Before each commit. A process that was frozen for long may have lost its lease."""
        if not self._hold.is_ours():
            raise SaveError("another run has taken the folder over")


def _take_patiently(storage: Storage) -> _Hold:
    """When a run is started again, a file server may still keep the lock of the host that was lost."""
    deadline = time.monotonic() + _LOCK_LINGERS * (_start()[1] > 0)
    has_told = False
    while True:
        try:
            return _take(storage)
        except Exception as error:
            if time.monotonic() >= deadline:
                raise
            if not has_told:
                why = "it is still claimed" if isinstance(error, BlockingIOError) else reason(error)
                _log.warning("Waiting up to %d s for %s: %s.", _LOCK_LINGERS, storage.location, why)
            has_told = True
            time.sleep(RENEWAL / 4)


def _take(storage: Storage) -> _Hold:
    if (release := storage.lock()) is not None:
        return _Hold(release, lambda: True)
    lease = _Lease(storage)
    return _Hold(lease.release, lease.is_ours)


def _leave(location: str, hold: _Hold, owner: int) -> None:
    hold.claims -= 1
    if not hold.claims and os.getpid() == owner:  # A forked child must not end its parent's.
        _holds.pop(location, None)
        hold.release()


class _Lease:
    """A file that its holder keeps rewriting. Others watch whether it changes, so no clocks need agree.

    Whose it is stands in a second file, written once, since a holder that was frozen may yet send one renewal.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._token = secrets.token_hex(8).encode()
        self._ended = threading.Event()
        if (seen := self._read()) is not None and _has_ended(seen):
            seen = None
        if seen is not None:
            _log.info("Waiting up to %d s to see whether the run that claimed %s is alive.", EXPIRY, storage.location)
        deadline = time.monotonic() + EXPIRY
        while seen is not None and time.monotonic() < deadline:
            time.sleep(RENEWAL / 8)
            seen = self._unchanged(seen)
        _ended.update([_holder(seen)] if seen else [])
        self._write()
        storage.write(_OWNER, [self._token])
        time.sleep(RENEWAL / 8)  # Of two that start together, the later write wins.
        if not self.is_ours():
            raise BlockingIOError
        self._thread = threading.Thread(target=self._renew, daemon=True)
        self._thread.start()

    def is_ours(self) -> bool:
        return self._read(_OWNER) == self._token

    def release(self) -> None:
        self._ended.set()
        with suppress(Exception):  # It then ends as a dead run's does.
            self._thread.join(EXPIRY)
            if self.is_ours():
                self._storage.delete(_OWNER)
                self._storage.delete(_LEASE)

    def _unchanged(self, seen: bytes) -> bytes | None:
        if (now := self._read()) not in (seen, None):
            raise BlockingIOError
        return now

    def _renew(self) -> None:
        while not self._ended.wait(RENEWAL):
            with suppress(Exception):  # The next renewal may get through.
                if not self.is_ours():
                    return
                self._write()

    def _read(self, name: str = _LEASE) -> bytes | None:
        try:
            return self._storage.read(name)
        except FileNotFoundError:
            return None

    def _write(self) -> None:
        holder = {"host": socket.gethostname(), "renewed": time.time()}
        self._storage.write(_LEASE, [json.dumps(holder | {"start": _start()}).encode()])


def _start() -> tuple[str, int]:
    """The run that this process belongs to, and which start of it."""
    return os.environ.get(RUN, _PROCESS), int(os.environ.get(ATTEMPT, 0))


def _holder(lease: bytes) -> tuple[str, int]:
    with suppress(ValueError, KeyError, TypeError):
        run, attempt = json.loads(lease)["start"]
        return str(run), int(attempt)
    return repr(lease), 0


def _has_ended(lease: bytes) -> bool:
    """An executor starts a run again only after giving up its earlier workers, so they need not be waited for."""
    run, attempt = _holder(lease)
    own_run, own_attempt = _start()
    return (run == own_run and attempt < own_attempt) or (run != own_run and (run, attempt) in _ended)
