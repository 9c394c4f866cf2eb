"""The worker agent: the parent of one worker's process. It lives in the driver, a Ray actor, or a task of srun."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import IO, Any, Literal

import psutil

from meshwright_cluster.workers.messages import Assignment, Event, Lost, Order, Output, Suspended

_POLL_SECONDS = 0.2
_MAX_LINE_BYTES = 2**16
# The polls in a row at which a worker must be suspended before that is reported. A profiler stops it for less.
_SUSPENDED_POLLS = 10
# gRPC, over which JAX's processes meet, would wait for ever on one of these.
_PROXY_VARIABLES = ("grpc_proxy", "http_proxy", "https_proxy")


@dataclass(frozen=True)
class Site:
    """Where a worker will run.

    Attributes:
        node: An id that the workers of one host share.
        address: The host's IP address.
        port: A port that was free there.
        scratch: An empty folder there.
        interface: The network interface that has the address, if it is known.
    """

    node: str
    address: str
    port: int
    scratch: str
    interface: str | None


class WorkerAgent:
    """Starts one worker's process, passes orders to it, and reports its events.

    Args:
        emit: Called with each event, from the agent's threads.
        capture_output: Report the worker's output as events too. Otherwise it shares this process's streams.
    """

    def __init__(self, emit: Callable[[Event], None], *, capture_output: bool) -> None:
        self._emit = emit
        self._capture_output = capture_output
        self._process: subprocess.Popen[bytes] | None = None
        # The assignment comes first, and None last.
        self._outbox: SimpleQueue[Assignment | Order | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._scratch: str | None = None
        self._has_disconnected = False

    def prepare_site(self, node: str, address: str) -> Site:
        """Find a free port at this host's `address`, and make a scratch folder that lasts until `close`."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family) as probe:
            port = probe.getsockname()[1]
        self._scratch = tempfile.mkdtemp(prefix="meshwright-")
        return Site(node, address, port, self._scratch, _interface_with(address))

    def start(self, assignment: Assignment, environ: Mapping[str, str]) -> None:
        if "MASTER_ADDR" in environ and any(name.lower() in _PROXY_VARIABLES for name in environ):
            environ = {**environ, **no_proxy(environ, environ["MASTER_ADDR"])}
        agent_end, worker_end = Pipe()
        python_flags = ["-P", "-u"] if self._capture_output else ["-P"]
        output = subprocess.PIPE if self._capture_output else None
        with worker_end:
            # In a session of its own, so that Ctrl-C reaches only the driver, which then stops all.
            self._process = process = subprocess.Popen(
                [sys.executable, *python_flags, "-m", f"{__package__}.process", str(worker_end.fileno())],
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[worker_end.fileno()],
                start_new_session=True,
            )
        self._outbox.put(assignment)
        sender = self._start_thread(self._drain_outbox, agent_end)
        self._start_thread(self._relay_events, agent_end, process, sender)
        if self._capture_output:
            self._start_thread(self._relay_output, "stdout", process.stdout)
            self._start_thread(self._relay_output, "stderr", process.stderr)

    def send(self, order: Order) -> None:
        """Queue an order. It never waits, not even for a frozen worker."""
        self._outbox.put(order)

    def check_health(self) -> Lost | None:
        """Say whether the worker is lost. A process that holds a device may take seconds to die."""
        if self._process is None or not self._has_disconnected:
            return None
        self.wait(time.monotonic() + 5)
        status = self._process.poll()
        return Lost("is dying" if status is None else _describe_exit(status))

    def send_signal(self, number: int) -> None:
        """Signal the worker, and the processes that it has started."""
        if self._process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def wait(self, deadline: float) -> None:
        """Wait for the worker to exit, at most until that time of `time.monotonic`."""
        if self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        """Kill what is left, and remove the scratch folder."""
        self.send_signal(signal.SIGKILL)
        deadline = time.monotonic() + 5
        self.wait(deadline)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._process = None
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _start_thread(self, target: Callable[..., None], *args: Any) -> threading.Thread:
        thread = threading.Thread(target=target, args=args, daemon=True)
        self._threads.append(thread)
        thread.start()
        return thread

    def _drain_outbox(self, worker: Connection) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                worker.send(message)

    def _relay_events(self, worker: Connection, process: subprocess.Popen[bytes], sender: threading.Thread) -> None:
        with suppress(EOFError, OSError):
            self._receive_until_exit(worker, process)
        self._has_disconnected = True
        self._emit(Lost(_describe_exit(process.wait())))
        self._outbox.put(None)
        sender.join()
        worker.close()

    def _receive_until_exit(self, worker: Connection, process: subprocess.Popen[bytes]) -> None:
        suspended_polls = 0
        while True:
            if worker.poll(_POLL_SECONDS):
                self._emit(worker.recv())
                suspended_polls = 0
                continue
            # A worker's own children may keep its end open after it has died.
            if process.poll() is not None and not worker.poll():
                return
            suspended_polls = suspended_polls + 1 if _is_suspended(process.pid) else 0
            if suspended_polls == _SUSPENDED_POLLS:
                self._emit(Suspended(process.pid, socket.gethostname()))

    def _relay_output(self, stream: Literal["stdout", "stderr"], pipe: IO[bytes]) -> None:
        with pipe:
            while line := pipe.readline(_MAX_LINE_BYTES):
                self._emit(Output(stream, line.decode(errors="replace").removesuffix("\n")))


def stop_workers(agents: Sequence[WorkerAgent], grace_seconds: float, *, graceful: bool) -> None:
    """End the workers and what they started. Ctrl-C only skips the wait.

    Args:
        agents: The workers' agents.
        grace_seconds: The time until they are killed.
        graceful: Tell them that they may exit. Otherwise they get SIGTERM at once.
    """
    deadline = time.monotonic() + grace_seconds
    try:
        for agent in agents:
            if graceful:
                agent.send("done")
            else:
                agent.send_signal(signal.SIGTERM)
        for agent in agents:
            agent.wait(deadline)
    finally:
        for agent in agents:
            agent.send_signal(signal.SIGKILL)
        for agent in agents:
            agent.close()


def world_variables(sites: Sequence[Site]) -> list[dict[str, str]]:
    """torchrun's variables for each rank. The sites of one node must be neighbours."""
    nodes = [site.node for site in sites]
    master = sites[0]
    shared = {"WORLD_SIZE": str(len(sites)), "MASTER_ADDR": master.address, "MASTER_PORT": str(master.port)}
    if len(set(nodes)) == 1:  # Meeting at a file spares torch a look-up of the host's name.
        shared["MESHWRIGHT_RENDEZVOUS"] = f"{master.scratch}/store"
    by_rank = []
    for rank, node in enumerate(nodes):
        local_rank = rank - nodes.index(node)
        ranks = {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(nodes.count(node))}
        by_rank.append(shared | ranks)
    return by_rank


def host_defaults(site: Site) -> dict[str, str]:
    """Variables that the host's own overrule. gloo would take the interface of the host's name, often loopback."""
    return {"GLOO_SOCKET_IFNAME": site.interface} if site.interface else {}


def no_proxy(environ: Mapping[str, str], host: str) -> dict[str, str]:
    """The variable `no_proxy`, with `host` added."""
    existing = environ.get("no_proxy") or environ.get("NO_PROXY")
    return {"no_proxy": ",".join(filter(None, [existing, host]))}


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None


def _is_suspended(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status} before it finished. Its output is above"
    try:
        signal_name = signal.Signals(-status).name
    except ValueError:
        signal_name = f"signal {-status}"
    description = f"was ended by {signal_name}"
    if status == -signal.SIGKILL:
        description += ". That often means too little memory: see `meshwright plan`"
    return description
