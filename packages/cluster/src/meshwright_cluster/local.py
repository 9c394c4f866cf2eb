"""The local executor: worker processes on this machine, none of which outlives the call."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from meshwright import Plan
from meshwright.world import World
from meshwright_cluster.options import Supervised
from meshwright_cluster.workers.agent import WorkerAgent, host_defaults, stop, world_variables
from meshwright_cluster.workers.groups import Group, Start
from meshwright_cluster.workers.messages import Assignment, Order, pack
from meshwright_cluster.workers.supervisor import Supervisor


class LocalExecutor(Supervised):
    """Runs a function in processes on this machine, none of which outlives the call.

    Workers are fresh interpreters, and get the function by value, so it may come from a script or a notebook. A key
    that only `ray` or `slurm` has gives a warning.
    """

    name: Literal["local"] = "local"
    """Processes on this machine."""

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return self._run("auto", function, *args)

    def launch(self, function: Callable[..., Any], plan: Plan, *args: Any) -> list[Any]:
        return self._run(plan.device, function, plan, *args)

    def _run(self, device: str, function: Callable[..., Any], *args: Any) -> list[Any]:
        needs = self.preemptions, self.failures, self.hang_seconds, self.join, self.environment
        if self.workers == 1 and not any(needs):
            return [function(*args)]
        assignment = Assignment(pack(function, *args), self.join, device)
        return Supervisor(self, partial(_workers, self.workers)).supervise(assignment).deliver()


class LocalGroup(Group):
    def __init__(self, start: Start, size: int, *, captures: bool) -> None:
        self.size = size
        self._start = start
        self.keepers = [WorkerAgent(partial(start.emit, rank), captures=captures) for rank in range(size)]

    def tell(self, order: Order) -> None:
        for keeper in self.keepers:
            keeper.tell(order)

    def call_roll(self) -> None:
        for rank, keeper in enumerate(self.keepers):
            if lost := keeper.answer():
                self._start.emit(rank, lost)

    def stop(self, grace: float, *, gently: bool) -> None:
        stop(self.keepers, grace, gently=gently)

    def __enter__(self) -> "LocalGroup":
        return self

    def __exit__(self, *error: Any) -> None:
        self.stop(0, gently=False)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(workers: int) -> Mapping[str, str]:
    """Workers on this machine share its cores."""
    return {"OMP_NUM_THREADS": str(max(1, cores() // workers))}


@contextmanager
def _workers(size: int, start: Start) -> Iterator[Group]:
    with LocalGroup(start, size, captures=False) as group:
        site = group.keepers[0].site("", World.address)
        for keeper, world in zip(group.keepers, world_variables([site] * size), strict=True):
            keeper.start(
                start.assignment, {**threads_for(size), **host_defaults(site), **os.environ, **start.environ, **world}
            )
        yield group
