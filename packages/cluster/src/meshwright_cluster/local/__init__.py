"""The local executor: worker processes on this machine, none of which outlives the call."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Literal, cast

import cloudpickle

from meshwright import MeshwrightError, UsageError
from meshwright.errors import summary
from meshwright.interfaces import Executor
from meshwright.registry import registry

# Seconds: for a death to show itself behind its peers' errors, and for a worker to end when it is told to.
_SETTLING, _GRACE = 0.3, 5.0
# Seconds after one worker has returned, until the others are suspected of waiting for it.
_PATIENCE = 30.0
_log = logging.getLogger("meshwright.cluster")


class LocalExecutor(Executor):
    """Workers are fresh interpreters, and get the function by value, so it may come from a script or a notebook."""

    name: Literal["local"] = "local"

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        if self.workers == 1:
            return [function(*args)]
        try:
            work = cloudpickle.dumps((function, args))
        except Exception as error:
            raise UsageError(
                f"The function or its arguments cannot be sent to the workers ({summary(error)}). "
                "Make open files, locks and models inside the function."
            ) from error
        with ExitStack() as stack:
            environ = _environ(
                self.workers, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="meshwright-")))
            )
            processes: list[subprocess.Popen[bytes]] = []
            stack.callback(_stop, processes)
            connections = []
            for rank in range(self.workers):
                ours, theirs = Pipe()
                connections.append(stack.enter_context(ours))
                with theirs:
                    # In a session of its own, so that Ctrl-C reaches only this process, which then stops all.
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-m", f"{__name__}.worker", str(theirs.fileno())],
                        env=environ | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                        stdin=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno()],
                        start_new_session=True,
                    )
                processes.append(process)
            for connection in connections:
                with suppress(OSError):  # A worker that has died is reported below.
                    connection.send((sys.path, sys.argv, _plugins(), work))
            with _passing_signals_on(connections):
                results = _results(connections, processes)
            # They leave together, since a JAX process that loses its coordinator aborts.
            for connection in connections:
                with suppress(OSError):
                    connection.send("done")
            _wait(processes, 6 * _GRACE)
            return results


@contextmanager
def _passing_signals_on(connections: list[Connection]) -> Iterator[None]:
    """Workers that handle a signal, to save a checkpoint, get all the time they need, or until a second Ctrl-C.

    If the signal simply ends them, it then has its usual effect on this process.
    """
    stops: list[int] = []

    def pass_on(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in stops:
            stops.clear()
            raise KeyboardInterrupt
        stops.extend([number] * (number != signal.SIGUSR1))
        for connection in connections:
            with suppress(OSError):
                connection.send(number)

    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                    stack.callback(signal.signal, number, signal.signal(number, pass_on) or signal.SIG_DFL)
            yield
    except _DeathError:
        if stops:
            signal.raise_signal(stops[0])
        raise


class _DeathError(MeshwrightError):
    """A worker ended with neither a result nor an error."""


def _plugins() -> dict[str, str]:
    return {plugin.name: str(plugin) for plugin in registry().plugins if plugin.error is None}


def _environ(workers: int, scratch: Path) -> dict[str, str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // workers)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    world = {"WORLD_SIZE": workers, "LOCAL_WORLD_SIZE": workers, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return (
        defaults
        | dict(os.environ)
        | {name: str(value) for name, value in world.items()}
        | {"MESHWRIGHT_RENDEZVOUS": str(scratch / "store")}
    )


def _results(connections: list[Connection], processes: list[subprocess.Popen[bytes]]) -> list[Any]:
    results: dict[int, Any] = {}
    errors: list[tuple[float, BaseException]] = []
    waiting, quiet = list(connections), 0
    while waiting:
        ready = cast(list[Connection], wait(waiting, _SETTLING))
        # A worker's own children may keep its end open after it has died.
        dead = [connection for connection in waiting if processes[connections.index(connection)].poll() is not None]
        if errors and not (ready or dead):
            break
        quiet = 0 if ready or not results else quiet + 1
        if quiet == round(_PATIENCE / _SETTLING):
            message = "Worker %d has returned, and worker %d has not. It may be waiting for it in a collective."
            _log.warning(message, min(results), connections.index(waiting[0]))
        for connection in {*dead, *ready}:
            waiting.remove(connection)
            rank = connections.index(connection)
            try:
                moment, value, trace = cloudpickle.loads(connection.recv_bytes() if connection.poll() else b"")
            except (EOFError, OSError):
                errors.append((0, _death(rank, processes[rank])))
                continue
            if trace is None:
                results[rank] = value
            else:
                value.add_note(f"Raised in worker {rank}:\n{trace}")
                errors.append((moment, value))
    if errors:
        raise min(errors, key=lambda item: item[0])[1]  # The later ones are of peers that lost this worker.
    return [results[rank] for rank in sorted(results)]


def _death(rank: int, process: subprocess.Popen[bytes]) -> MeshwrightError:
    _wait([process], _GRACE)
    if (status := process.returncode) is None or status >= 0:
        return _DeathError(f"Worker {rank} exited with status {status} before it finished. Its output is above.")
    memory = " That often means too little memory: use fewer workers, or run `meshwright plan`." * (
        status == -signal.SIGKILL
    )
    return _DeathError(f"Worker {rank} was ended by {signal.Signals(-status).name}.{memory}")


def _wait(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """End the workers and what they started. A second Ctrl-C only skips the wait."""

    def send(number: signal.Signals) -> None:
        for process in processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    try:
        send(signal.SIGTERM)
        _wait(processes, _GRACE)
    finally:
        send(signal.SIGKILL)
        _wait(processes, _GRACE)
