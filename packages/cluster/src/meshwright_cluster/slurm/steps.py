"""A group of workers as a step of a job: srun's tasks, and the supervisor's connections to them."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from meshwright.errors import listing
from meshwright_cluster.errors import PreemptionError
from meshwright_cluster.slurm.task import KEY
from meshwright_cluster.workers.agent import Site, world_variables
from meshwright_cluster.workers.groups import Group, Start
from meshwright_cluster.workers.messages import Lost, Order

# Seconds that a live host may take to answer, and to start a task.
_ANSWERING = 60.0
_STARTING = 600.0
_log = logging.getLogger("meshwright.cluster")


class AllocationError(Exception):
    """A node may be gone, and only the queue can give another."""


@contextmanager
def step(sizes: list[int], each: int, is_damaged: threading.Event, start: Start) -> Iterator[Group]:
    """srun starts a keeper for each worker, which calls back. A connection must prove that it knows the key."""
    if is_damaged.is_set():
        raise AllocationError
    command = ["srun", "--export=ALL", "--kill-on-bad-exit=0", f"--wait={_ANSWERING:.0f}", "--distribution=block"]
    size = sizes[0]
    key = secrets.token_hex(32)
    if each:
        size = next(size for size in sizes if size <= each * int(os.environ["SLURM_JOB_NUM_NODES"]))
        command += [f"--nodes={size // each}", f"--ntasks-per-node={each}"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # Some versions of srun do not inherit it.
        command += [f"--cpus-per-task={cpus}"]
    if size < sizes[0]:
        _log.warning("Running on %d of %d workers, until the job is next queued.", size, sizes[0])
    with ExitStack() as stack:
        both: dict[str, Any] = (
            {"family": socket.AF_INET6, "dualstack_ipv6": True} if socket.has_dualstack_ipv6() else {}
        )
        server = stack.enter_context(socket.create_server(("", 0), backlog=size, **both))
        server.settimeout(0.1)
        task = sys.executable, "-P", "-m", f"{__package__}.task", str(server.getsockname()[1])
        srun = subprocess.Popen(
            [*command, f"--ntasks={size}", *task], env=os.environ | {KEY: key}, stdin=subprocess.DEVNULL
        )
        stack.callback((group := _Tasks(size, start, srun, is_damaged)).close)
        deadline = time.monotonic() + _STARTING
        while len(group.sites) < size:
            with suppress(TimeoutError):
                threading.Thread(target=group.serve, args=(server.accept()[0], key.encode()), daemon=True).start()
            start.pause()
            if srun.poll() is not None or group.gone or time.monotonic() > deadline:
                is_damaged.set()
                missing = listing(str(rank) for rank in range(size) if rank in group.gone or rank not in group.sites)
                raise PreemptionError(f"srun could not start the worker(s) {missing}. Its output is above.")
        server.close()
        for rank, world in enumerate(world_variables([group.sites[rank] for rank in range(size)])):
            group.send(rank, "start", start.assignment, start.environ | world)
        yield group


class _Tasks(Group):
    def __init__(self, size: int, start: Start, srun: subprocess.Popen[bytes], is_damaged: threading.Event) -> None:
        self._is_damaged = is_damaged
        self._is_stopping = False
        self.size = size
        self._start = start
        self._srun = srun
        self.sites: dict[int, Site] = {}
        self.gone: set[int] = set()
        self._answered: set[int] = set()
        self._connections: dict[int, Connection] = {}

    def serve(self, caller: socket.socket, key: bytes) -> None:
        caller.setblocking(True)
        rank = None
        connection = Connection(caller.detach())
        with connection, suppress(EOFError, OSError, AuthenticationError):
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            rank, site = connection.recv()
            self._connections[rank], self.sites[rank] = connection, site
            while True:
                event = connection.recv()
                if event is None:  # The answer to a roll call.
                    self._answered.add(rank)
                else:
                    self._start.emit(rank, event)
        if rank is not None:
            if not self._is_stopping:
                self._is_damaged.set()
            self.gone.add(rank)
            self._start.emit(rank, Lost("was lost with its node or its task"))

    def send(self, rank: int, *message: Any) -> None:
        with suppress(OSError):
            self._connections[rank].send(message)

    def tell(self, order: Order) -> None:
        for rank in self._connections:
            self.send(rank, "tell", order)

    def call_roll(self) -> None:
        for rank in self._connections:
            self.send(rank, "answer")
        for rank in self._missing(lambda: self._answered | self.gone, _ANSWERING):
            self._start.emit(rank, Lost("does not answer"))

    def stop(self, grace: float, *, gently: bool) -> None:
        self._is_stopping = True
        for rank in self._connections:
            self.send(rank, "stop", grace, gently)
        if self._missing(lambda: self.gone, grace + 10):
            self._is_damaged.set()

    def close(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._srun.wait(5 * (len(self.gone) == self.size))
        for end in (self._srun.terminate, self._srun.kill):
            end()
            with suppress(subprocess.TimeoutExpired):
                self._srun.wait(_ANSWERING)

    def _missing(self, present: Callable[[], set[int]], seconds: float) -> set[int]:
        deadline = time.monotonic() + seconds
        while (missing := set(range(self.size)) - present()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return missing
