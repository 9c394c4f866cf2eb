"""The actor that holds a worker's resources. The worker is a fresh process, free of Ray's threads and handlers."""

from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue

import ray

from meshwright_cluster.ray.settings import outside_ray
from meshwright_cluster.workers.agent import Site, WorkerAgent, stop
from meshwright_cluster.workers.messages import Assignment, Event, Lost, Order


class KeeperActor:
    def __init__(self) -> None:
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._keeper = WorkerAgent(self._events.put, captures=True)

    def site(self) -> tuple[Site, list[str]]:
        """With the ids of its GPUs."""
        context = ray.get_runtime_context()
        gpus = list(map(str, context.get_accelerator_ids().get("GPU", [])))
        return self._keeper.site(context.get_node_id(), ray.util.get_node_ip_address()), gpus

    def start(self, assignment: Assignment, defaults: Mapping[str, str], environ: Mapping[str, str]) -> None:
        self._keeper.start(assignment, {**defaults, **outside_ray(), **environ})

    def events(self) -> list[Event | None]:
        """Waits for at least one. None is the last."""
        found = [self._events.get()]
        with suppress(Empty):
            while True:
                found.append(self._events.get_nowait())
        return found

    def tell(self, order: Order) -> None:
        self._keeper.tell(order)

    def answer(self) -> Lost | None:
        return self._keeper.answer()

    def stop(self, grace: float, gently: bool) -> None:
        stop([self._keeper], grace, gently=gently)
        self._events.put(None)
