"""A group of workers as a job step: srun's tasks, and the supervisor's connections to them."""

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
from meshwright_cluster.slurm.task import AUTH_KEY_VARIABLE
from meshwright_cluster.workers.agent import Site, world_variables
from meshwright_cluster.workers.groups import Attempt, Group
from meshwright_cluster.workers.messages import Lost, Order

# How long a live host may take to answer, and to start a task.
_REPLY_TIMEOUT_SECONDS = 60.0
_START_TIMEOUT_SECONDS = 600.0
_log = logging.getLogger("meshwright.cluster")


class AllocationError(Exception):
    """A node may be gone, and only the queue can give another."""


@contextmanager
def start_job_step(
    sizes: list[int], workers_per_node: int, has_lost_node: threading.Event, attempt: Attempt
) -> Iterator[Group]:
    """Start an agent for each worker with srun. Each connects back, and must prove that it knows the key.

    Args:
        sizes: The numbers of workers that will do, largest first.
        workers_per_node: 0 if SLURM chooses the nodes.
        has_lost_node: Shared by the job's steps. Once a step has set it, no other starts.
        attempt: What the workers run.
    """
    if has_lost_node.is_set():
        raise AllocationError
    size = _size_for_allocation(sizes, workers_per_node)
    if size < sizes[0]:
        _log.warning("Running on %d of %d workers, until the job is next queued.", size, sizes[0])
    auth_key = secrets.token_hex(32)
    with ExitStack() as stack:
        server = stack.enter_context(_listen(backlog=size))
        server.settimeout(0.1)
        command = _srun_command(size, workers_per_node, port=server.getsockname()[1])
        srun = subprocess.Popen(command, env=os.environ | {AUTH_KEY_VARIABLE: auth_key}, stdin=subprocess.DEVNULL)
        group = _TaskGroup(size, attempt, srun, has_lost_node)
        stack.callback(group.close)
        group.accept_tasks(server, auth_key.encode())
        server.close()
        group.start_workers()
        yield group


def _size_for_allocation(sizes: list[int], workers_per_node: int) -> int:
    if not workers_per_node:
        return sizes[0]
    capacity = workers_per_node * int(os.environ["SLURM_JOB_NUM_NODES"])
    return next(size for size in sizes if size <= capacity)


def _listen(backlog: int) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), backlog=backlog, family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0), backlog=backlog)


def _srun_command(size: int, workers_per_node: int, port: int) -> list[str]:
    flags = ["--export=ALL", "--kill-on-bad-exit=0", f"--wait={_REPLY_TIMEOUT_SECONDS:.0f}", "--distribution=block"]
    if workers_per_node:
        flags += [f"--nodes={size // workers_per_node}", f"--ntasks-per-node={workers_per_node}"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # Some versions of srun do not inherit it.
        flags.append(f"--cpus-per-task={cpus}")
    return ["srun", *flags, f"--ntasks={size}", sys.executable, "-P", "-m", f"{__package__}.task", str(port)]


class _TaskGroup(Group):
    """The tasks of one srun. `task.py` is the other end of each connection."""

    def __init__(
        self, size: int, attempt: Attempt, srun: subprocess.Popen[bytes], has_lost_node: threading.Event
    ) -> None:
        self.size = size
        self._attempt = attempt
        self._srun = srun
        self._has_lost_node = has_lost_node
        self._is_stopping = False
        self._connections: dict[int, Connection] = {}
        self._sites: dict[int, Site] = {}
        self._answered: set[int] = set()
        self._disconnected: set[int] = set()

    def accept_tasks(self, server: socket.socket, auth_key: bytes) -> None:
        """Return when every task has connected, or raise PreemptionError."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while len(self._sites) < self.size:
            with suppress(TimeoutError):
                task_socket, _ = server.accept()
                threading.Thread(target=self._serve, args=(task_socket, auth_key), daemon=True).start()
            self._attempt.pause()
            if self._srun.poll() is not None or self._disconnected or time.monotonic() > deadline:
                self._has_lost_node.set()
                missing = [rank for rank in range(self.size) if rank in self._disconnected or rank not in self._sites]
                ranks = listing(map(str, missing))
                raise PreemptionError(f"srun could not start the worker(s) {ranks}. Its output is above.")

    def start_workers(self) -> None:
        sites = [self._sites[rank] for rank in range(self.size)]
        for rank, world in enumerate(world_variables(sites)):
            self._send_to(rank, "start", self._attempt.assignment, self._attempt.environ | world)

    def send(self, order: Order) -> None:
        self._send_to_all("order", order)

    def check_health(self) -> None:
        self._send_to_all("check_health")
        for rank in self._await_ranks(lambda: self._answered | self._disconnected, _REPLY_TIMEOUT_SECONDS):
            self._attempt.emit(rank, Lost("does not answer"))

    def stop(self, grace_seconds: float, *, graceful: bool) -> None:
        self._is_stopping = True
        self._send_to_all("stop", grace_seconds, graceful)
        still_connected = self._await_ranks(lambda: self._disconnected, grace_seconds + 10)
        if still_connected:
            self._has_lost_node.set()

    def close(self) -> None:
        """End srun. If all its tasks have left, it first gets a moment to end by itself."""
        all_have_left = len(self._disconnected) == self.size
        with suppress(subprocess.TimeoutExpired):
            self._srun.wait(5 if all_have_left else 0)
        for end in (self._srun.terminate, self._srun.kill):
            end()
            with suppress(subprocess.TimeoutExpired):
                self._srun.wait(_REPLY_TIMEOUT_SECONDS)

    def _serve(self, task_socket: socket.socket, auth_key: bytes) -> None:
        """Authenticate a task, and relay its events until it disconnects."""
        task_socket.setblocking(True)
        rank = None
        connection = Connection(task_socket.detach())
        with connection, suppress(EOFError, OSError, AuthenticationError):
            deliver_challenge(connection, auth_key)
            answer_challenge(connection, auth_key)
            rank, site = connection.recv()
            self._connections[rank] = connection
            self._sites[rank] = site
            while True:
                event = connection.recv()
                if event is None:  # The answer to a health check.
                    self._answered.add(rank)
                else:
                    self._attempt.emit(rank, event)
        if rank is not None:
            if not self._is_stopping:
                self._has_lost_node.set()
            self._disconnected.add(rank)
            self._attempt.emit(rank, Lost("was lost with its node or its task"))

    def _send_to(self, rank: int, *message: Any) -> None:
        with suppress(OSError):
            self._connections[rank].send(message)

    def _send_to_all(self, *message: Any) -> None:
        for rank in self._connections:
            self._send_to(rank, *message)

    def _await_ranks(self, arrived: Callable[[], set[int]], timeout_seconds: float) -> set[int]:
        """Wait until `arrived` gives all ranks. Return those that are still missing at the timeout."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            missing = set(range(self.size)) - arrived()
            if not missing or time.monotonic() >= deadline:
                return missing
            time.sleep(0.05)
