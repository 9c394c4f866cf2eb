"""The local executor: worker processes on this machine, none of which outlives the call."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from meshwright import Plan
from meshwright.world import World
from meshwright_cluster.options import Supervised
from meshwright_cluster.workers.agent import WorkerAgent, host_defaults, stop_workers, world_variables
from meshwright_cluster.workers.groups import Attempt, Group
from meshwright_cluster.workers.messages import Assignment, Order, pack
from meshwright_cluster.workers.supervisor import Supervisor


class LocalExecutor(Supervised):
    """Runs a function in worker processes on this machine, as torchrun would. None of them outlives the call.

    Workers are new interpreters, and get the function by value, so it may come from a script or a notebook. A key
    that only `ray` or `slurm` has gives a warning.
    """

    name: Literal["local"] = "local"
    """Processes on this machine."""

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return self._run("auto", function, *args)

    def launch(self, function: Callable[..., Any], plan: Plan, *args: Any) -> list[Any]:
        return self._run(plan.device, function, plan, *args)

    def _run(self, device: str, function: Callable[..., Any], *args: Any) -> list[Any]:
        needs_own_process = self.preemptions or self.failures or self.hang_seconds or self.join or self.environment
        if self.workers == 1 and not needs_own_process:
            return [function(*args)]
        assignment = Assignment(pack(function, *args), self.join, device)
        supervisor = Supervisor(self, partial(_start_group, self.workers))
        return supervisor.supervise(assignment).unwrap()


class LocalGroup(Group):
    """Workers whose agents are all in this process. Leaving it as a context stops them."""

    def __init__(self, attempt: Attempt, size: int, *, capture_output: bool) -> None:
        self.size = size
        self._attempt = attempt
        self.agents = [WorkerAgent(partial(attempt.emit, rank), capture_output=capture_output) for rank in range(size)]

    def send(self, order: Order) -> None:
        for agent in self.agents:
            agent.send(order)

    def check_health(self) -> None:
        for rank, agent in enumerate(self.agents):
            if lost := agent.check_health():
                self._attempt.emit(rank, lost)

    def stop(self, grace_seconds: float, *, graceful: bool) -> None:
        stop_workers(self.agents, grace_seconds, graceful=graceful)

    def __enter__(self) -> "LocalGroup":
        return self

    def __exit__(self, *error: Any) -> None:
        self.stop(0, graceful=False)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_variables(workers: int) -> Mapping[str, str]:
    """The environment with which that many workers share this machine's cores."""
    return {"OMP_NUM_THREADS": str(max(1, usable_cores() // workers))}


@contextmanager
def _start_group(size: int, attempt: Attempt) -> Iterator[Group]:
    with LocalGroup(attempt, size, capture_output=False) as group:
        site = group.agents[0].prepare_site(node="", address=World.address)
        defaults = {**thread_variables(size), **host_defaults(site)}
        for agent, world in zip(group.agents, world_variables([site] * size), strict=True):
            agent.start(attempt.assignment, {**defaults, **os.environ, **attempt.environ, **world})
        yield group
