"""Locks a folder, so that two live processes never save into it. A dead process's claim ends by itself."""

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
from typing import NamedTuple

from meshwright import UsageError
from meshwright.interfaces import Storage
from meshwright.runtime.heartbeats import ATTEMPT, RUN
from meshwright_checkpoint.errors import SaveError
from meshwright_checkpoint.storage import reason

__all__ = ["Claim"]

_LEASE_FILE = ".lease.json"
_OWNER_FILE = ".lease-owner"
_RENEWAL_SECONDS = 4.0
# A lease that is not renewed for this long has expired.
_EXPIRY_SECONDS = 20.0
# How long a file server may keep the lock of a host that was lost.
_STALE_LOCK_SECONDS = 300.0
_log = logging.getLogger("meshwright.checkpoint")


@dataclass
class _Lock:
    """A storage's own lock, or a lease, with the number of claims that share it."""

    release: Callable[[], None]
    is_ours: Callable[[], bool]
    claim_count: int = 0


class _Attempt(NamedTuple):
    """A run's id, and how often its executor has restarted it."""

    run: str
    number: int


# By location. The stores of one process share a lock, since a notebook makes new ones freely.
_locks: dict[str, _Lock] = {}
# Holders who have let one lease expire. Their other leases need no waiting for.
_expired_holders: set[_Attempt] = set()
# The run's id, if no executor has set one.
_PROCESS_ID = secrets.token_hex(8)


class Claim:
    """An exclusive lock on a folder. It lasts until `release` is called, nothing refers to it, or the process ends.

    Args:
        storage: The folder. If its storage has no locks, a lease file is used.

    Raises:
        `UsageError` if another run is using the folder, or if it cannot be written.
    """

    def __init__(self, storage: Storage) -> None:
        location = storage.location
        try:
            self._lock = _locks.get(location) or _acquire_with_retries(storage)
        except BlockingIOError:
            raise UsageError(f"Another run is using {location}. Wait for it, or use another folder.") from None
        except Exception as error:
            raise UsageError(f"{location} cannot be written: {reason(error)}. Use another folder.") from error
        _locks[location] = self._lock
        self._lock.claim_count += 1
        self.release = weakref.finalize(self, _release, location, self._lock, os.getpid())

    def confirm(self) -> None:
        """Raise `SaveError` if the lock was lost, as after a long freeze of the process. Call it before each commit."""
        if not self._lock.is_ours():
            raise SaveError("another run has taken the folder over")


def _acquire_with_retries(storage: Storage) -> _Lock:
    """Only a restarted run retries, since a file server may still keep the lock of the host that was lost."""
    is_restart = _current_attempt().number > 0
    deadline = time.monotonic() + (_STALE_LOCK_SECONDS if is_restart else 0)
    has_warned = False
    while True:
        try:
            return _acquire(storage)
        except Exception as error:
            if time.monotonic() >= deadline:
                raise
            if not has_warned:
                cause = "it is still claimed" if isinstance(error, BlockingIOError) else reason(error)
                _log.warning("Waiting up to %d s for %s: %s.", _STALE_LOCK_SECONDS, storage.location, cause)
            has_warned = True
            time.sleep(_RENEWAL_SECONDS / 4)


def _acquire(storage: Storage) -> _Lock:
    if (release := storage.lock()) is not None:
        return _Lock(release, is_ours=lambda: True)
    lease = _Lease(storage)
    return _Lock(lease.release, lease.is_ours)


def _release(location: str, lock: _Lock, owner_pid: int) -> None:
    lock.claim_count -= 1
    if lock.claim_count == 0 and os.getpid() == owner_pid:  # A forked child must not release its parent's lock.
        _locks.pop(location, None)
        lock.release()


class _Lease:
    """A file that its holder keeps rewriting. Others watch whether it changes, so no clocks need agree.

    The owner is named in a second file, written once, since a holder that was frozen may yet send one renewal.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._token = secrets.token_hex(8).encode()
        self._released = threading.Event()
        self._wait_until_free()
        self._renew()
        storage.write(_OWNER_FILE, [self._token])
        time.sleep(_RENEWAL_SECONDS / 8)  # Of two that start together, the later write wins.
        if not self.is_ours():
            raise BlockingIOError
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)
        self._thread.start()

    def is_ours(self) -> bool:
        return self._read(_OWNER_FILE) == self._token

    def release(self) -> None:
        self._released.set()
        with suppress(Exception):  # The lease then expires, as a dead run's does.
            self._thread.join(_EXPIRY_SECONDS)
            if self.is_ours():
                self._storage.delete(_OWNER_FILE)
                self._storage.delete(_LEASE_FILE)

    def _wait_until_free(self) -> None:
        """Return when an existing lease is released or expires, and raise BlockingIOError if it is renewed."""
        lease = self._read(_LEASE_FILE)
        if lease is None or _is_abandoned(lease):
            return
        location = self._storage.location
        _log.info("Waiting up to %d s to see whether the run that claimed %s is alive.", _EXPIRY_SECONDS, location)
        deadline = time.monotonic() + _EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_RENEWAL_SECONDS / 8)
            latest = self._read(_LEASE_FILE)
            if latest is None:
                return
            if latest != lease:
                raise BlockingIOError
        if lease:
            _expired_holders.add(_holder_of(lease))

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with suppress(Exception):  # The next renewal may get through.
                if not self.is_ours():
                    return
                self._renew()

    def _renew(self) -> None:
        lease = {"host": socket.gethostname(), "renewed": time.time(), "start": _current_attempt()}
        self._storage.write(_LEASE_FILE, [json.dumps(lease).encode()])

    def _read(self, name: str) -> bytes | None:
        try:
            return self._storage.read(name)
        except FileNotFoundError:
            return None


def _current_attempt() -> _Attempt:
    return _Attempt(os.environ.get(RUN, _PROCESS_ID), int(os.environ.get(ATTEMPT, 0)))


def _holder_of(lease: bytes) -> _Attempt:
    with suppress(ValueError, KeyError, TypeError):
        run, number = json.loads(lease)["start"]
        return _Attempt(str(run), int(number))
    return _Attempt(repr(lease), 0)


def _is_abandoned(lease: bytes) -> bool:
    holder = _holder_of(lease)
    current = _current_attempt()
    if holder.run == current.run:  # An executor restarts a run only after giving up its earlier workers.
        return holder.number < current.number
    return holder in _expired_holders
