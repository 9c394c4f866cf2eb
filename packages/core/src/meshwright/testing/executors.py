"""The executors' suite: what `launch` and `start` rely on. Its workers import their functions from here."""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from meshwright.plan import Plan
from meshwright.world import World, from_torchrun

_ARGUMENT = {"text": "a; 'b' \"$c\" é", "numbers": [1, 2.5]}


def check_executor(name: str, *, workers: int = 2, seconds: float = 60.0, **options: Any) -> None:
    """Assert that an executor keeps the contract of `interfaces.Executor`.

    It runs three jobs, which need no framework and no shared disk. In one the workers meet at MASTER_ADDR and
    MASTER_PORT, in one a worker raises, and in one a worker dies. The section [executor] needs meshwright-cluster.

    Args:
        name: The executor's name.
        workers: How many workers to start, two or more.
        seconds: How long they may take to meet, and to be stopped.
        **options: The executor's other keys. Turn its restarts off.
    """
    assert workers > 1, "One worker shows nothing. Ask for two or more."
    plan = Plan(seed=7, executor={"name": name, "workers": workers, **options})
    results = plan.executor.launch(_report, plan, _ARGUMENT, seconds)
    wanted = [{"rank": rank, "size": workers, "seed": 7, "argument": _ARGUMENT} for rank in range(workers)]
    assert results == wanted, f"launch must give each worker's result by rank, {wanted}, not {results}"

    error = _error_of(lambda: plan.executor.run(_fail, "raise", seconds))
    match = re.search(r"The cause, at ([\d.]+), beside (\S+) port (\d+)", str(error))
    assert match, f"run must raise the first error of a worker, not {error!r}"
    raised_at, address, port = match.groups()
    deadline = float(raised_at) + seconds
    while time.time() < deadline and _listens(address, int(port)):
        time.sleep(0.05)
    assert time.time() < deadline, "When a worker raises, run must stop the others"

    error = _error_of(lambda: plan.executor.run(_fail, "exit", seconds))
    assert error is not None, "When a worker dies, run must raise"
    assert not isinstance(error, TimeoutError), "When a worker dies, run must stop the others"


def _error_of(call: Callable[[], Any]) -> Exception | None:
    try:
        call()
    except Exception as error:
        return error
    return None


def _listens(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((address, port), timeout=1):
        return True
    return False


@contextmanager
def _rendezvous(seconds: float) -> Iterator[World]:
    """Enters once all workers are there. Rank 0 listens until it leaves."""
    world = from_torchrun(os.environ)
    assert world is not None, "A worker must have the variables RANK, WORLD_SIZE and MASTER_ADDR"
    endpoint = (world.address, world.port)
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        if world.rank == 0:
            family = socket.AF_INET6 if ":" in world.address else socket.AF_INET
            server = stack.enter_context(socket.create_server(endpoint, family=family, backlog=4096))
            server.settimeout(seconds)
            try:
                others = [stack.enter_context(server.accept()[0]) for _ in range(1, world.size)]
            except TimeoutError:
                raise AssertionError(f"The workers must run at once, but not all came to {endpoint}") from None
            for other in others:
                other.sendall(b"!")
        else:
            while not _is_greeted(endpoint, seconds):
                assert time.monotonic() < deadline, f"The workers must run at once, but rank 0 is not at {endpoint}"
                time.sleep(0.05)
        yield world


def _is_greeted(endpoint: tuple[str, int], seconds: float) -> bool:
    with suppress(OSError), socket.create_connection(endpoint, timeout=seconds) as connection:
        return connection.recv(1) == b"!"
    return False


def _report(plan: Plan, argument: Any, seconds: float) -> dict[str, Any]:
    with _rendezvous(seconds) as world:
        if world.rank == 0:
            time.sleep(0.3)  # So that the order of ending is not that of the ranks.
        return {"rank": world.rank, "size": world.size, "seed": plan.seed, "argument": argument}


def _fail(failure: str, seconds: float) -> None:
    with _rendezvous(seconds) as world:
        if world.rank < world.size - 1:
            time.sleep(seconds + 1)  # As in a collective.
            raise TimeoutError("This worker was not stopped.")
        if failure == "exit":
            os._exit(3)
        raise RuntimeError(f"The cause, at {time.time()}, beside {world.address} port {world.port}")
