"""The parent of one worker's process: the driver itself, a Ray actor, or a task of srun."""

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
from typing import IO, Any

import psutil

from meshwright_cluster.workers.messages import Assignment, Event, Lost, Order, Output, Suspended

_LOOK = 0.2
_LONGEST_LINE = 2**16
# The looks in a row at which a worker must be suspended. A profiler stops it for less.
_SUSPENDED_LOOKS = 10
# gRPC, over which JAX's processes meet, would wait for ever on one of these.
_PROXIES = ("grpc_proxy", "http_proxy", "https_proxy")


@dataclass(frozen=True)
class Site:
    """Where a worker will run. `port` was free there, and `scratch` is an empty folder."""

    node: str
    address: str
    port: int
    scratch: str
    interface: str | None


class WorkerAgent:
    """Its threads call `emit`. With `captures`, the worker's output is events too."""

    def __init__(self, emit: Callable[[Event], None], *, captures: bool) -> None:
        self._emit = emit
        self._captures = captures
        self._process: subprocess.Popen[bytes] | None = None
        self._orders: SimpleQueue[Assignment | Order | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._scratch: str | None = None
        self._has_hung_up = False

    def site(self, node: str, address: str) -> Site:
        with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            port = probe.getsockname()[1]
        self._scratch = tempfile.mkdtemp(prefix="meshwright-")
        owners = [name for name, own in psutil.net_if_addrs().items() if any(x.address == address for x in own)]
        return Site(node, address, port, self._scratch, next(iter(owners), None))

    def start(self, assignment: Assignment, environ: Mapping[str, str]) -> None:
        if "MASTER_ADDR" in environ and any(name.lower() in _PROXIES for name in environ):
            environ = {**environ, **no_proxy(environ, environ["MASTER_ADDR"])}
        ours, theirs = Pipe()
        pipe = subprocess.PIPE if self._captures else None
        with theirs:
            # In a session of its own, so that Ctrl-C reaches only the driver, which then stops all.
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", *["-u"] * self._captures, "-m", f"{__package__}.process", str(theirs.fileno())],
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=pipe,
                stderr=pipe,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._orders.put(assignment)
        sender = self._spawn(self._send, ours)
        self._spawn(self._listen, ours, process, sender)
        for stream in ("stdout", "stderr") if self._captures else ():
            self._spawn(self._relay, stream, getattr(process, stream))

    def tell(self, order: Order) -> None:
        """It never waits, not even for a frozen worker."""
        self._orders.put(order)

    def answer(self) -> Lost | None:
        """To a roll call. A process that holds a device may take seconds to die."""
        if self._process is None or not self._has_hung_up:
            return None
        self.wait(time.monotonic() + 5)
        return Lost("is dying" if (status := self._process.poll()) is None else _ending(status))

    def signal(self, number: int) -> None:
        """To the worker and what it started."""
        if self._process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def wait(self, deadline: float) -> None:
        if self._process is not None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self.wait(deadline := time.monotonic() + 5)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._process = None
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _spawn(self, target: Callable[..., None], *args: Any) -> threading.Thread:
        self._threads.append(thread := threading.Thread(target=target, args=args, daemon=True))
        thread.start()
        return thread

    def _send(self, worker: Connection) -> None:
        with suppress(OSError):
            while (order := self._orders.get()) is not None:
                worker.send(order)

    def _listen(self, worker: Connection, process: subprocess.Popen[bytes], sender: threading.Thread) -> None:
        suspended_looks = 0
        with suppress(EOFError, OSError):
            # A worker's own children may keep its end open after it has died.
            while (is_ready := worker.poll(_LOOK)) or process.poll() is None or worker.poll():
                if is_ready:
                    self._emit(worker.recv())
                suspended_looks = suspended_looks + 1 if not is_ready and _is_suspended(process.pid) else 0
                if suspended_looks == _SUSPENDED_LOOKS:
                    self._emit(Suspended(process.pid, socket.gethostname()))
        self._has_hung_up = True
        self._emit(Lost(_ending(process.wait())))
        self._orders.put(None)
        sender.join()
        worker.close()

    def _relay(self, stream: Any, pipe: IO[bytes]) -> None:
        with pipe:
            while line := pipe.readline(_LONGEST_LINE):
                self._emit(Output(stream, line.decode(errors="replace").removesuffix("\n")))


def stop(keepers: Sequence[WorkerAgent], grace: float, *, gently: bool) -> None:
    """End the workers and what they started. Unless `gently`, they get SIGTERM at once. Ctrl-C only skips the wait."""
    deadline = time.monotonic() + grace
    try:
        for keeper in keepers:
            if gently:
                keeper.tell("done")
            else:
                keeper.signal(signal.SIGTERM)
        for keeper in keepers:
            keeper.wait(deadline)
    finally:
        for keeper in keepers:
            keeper.signal(signal.SIGKILL)
        for keeper in keepers:
            keeper.close()


def world_variables(sites: Sequence[Site]) -> list[dict[str, str]]:
    """torchrun's variables, for workers of which those on one node are neighbours."""
    nodes = [site.node for site in sites]
    first = sites[0]
    shared = {"WORLD_SIZE": str(len(sites)), "MASTER_ADDR": first.address, "MASTER_PORT": str(first.port)}
    # Meeting at a file spares torch a look-up of the host's name.
    shared |= {"MESHWRIGHT_RENDEZVOUS": f"{first.scratch}/store"} if len(set(nodes)) == 1 else {}
    return [
        shared | {"RANK": str(i), "LOCAL_RANK": str(i - nodes.index(node)), "LOCAL_WORLD_SIZE": str(nodes.count(node))}
        for i, node in enumerate(nodes)
    ]


def host_defaults(site: Site) -> dict[str, str]:
    """gloo would take the interface of the host's name, which is often loopback."""
    return {"GLOO_SOCKET_IFNAME": site.interface} if site.interface else {}


def no_proxy(environ: Mapping[str, str], host: str) -> dict[str, str]:
    return {"no_proxy": ",".join(filter(None, [environ.get("no_proxy") or environ.get("NO_PROXY"), host]))}


def _is_suspended(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status} before it finished. Its output is above"
    how = f"was ended by {next((each.name for each in signal.Signals if each == -status), f'signal {-status}')}"
    return how + ". That often means too little memory: see `meshwright plan`" * (status == -signal.SIGKILL)
