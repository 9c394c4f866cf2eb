"""The Ray actor that holds a worker's resources. The worker is a new process, free of Ray's threads and handlers."""

from collections.abc import Mapping
from contextlib import suppress
from queue import Empty, SimpleQueue

import ray

from meshwright_cluster.ray.settings import environ_outside_ray
from meshwright_cluster.workers.agent import Site, WorkerAgent, stop_workers
from meshwright_cluster.workers.messages import Assignment, Event, Lost, Order


class WorkerAgentActor:
    """A `WorkerAgent` that is called remotely, and queues its events until they are fetched."""

    def __init__(self) -> None:
        self._events: SimpleQueue[Event | None] = SimpleQueue()
        self._agent = WorkerAgent(self._events.put, capture_output=True)

    def prepare_site(self) -> tuple[Site, list[str]]:
        """The worker's site, and the ids of its GPUs."""
        context = ray.get_runtime_context()
        gpu_ids = [str(gpu_id) for gpu_id in context.get_accelerator_ids().get("GPU", [])]
        return self._agent.prepare_site(context.get_node_id(), ray.util.get_node_ip_address()), gpu_ids

    def start(self, assignment: Assignment, defaults: Mapping[str, str], environ: Mapping[str, str]) -> None:
        self._agent.start(assignment, {**defaults, **environ_outside_ray(), **environ})

    def events(self) -> list[Event | None]:
        """Wait for at least one event, and give all that are queued. None comes after the last."""
        events = [self._events.get()]
        with suppress(Empty):
            while True:
                events.append(self._events.get_nowait())
        return events

    def send(self, order: Order) -> None:
        self._agent.send(order)

    def check_health(self) -> Lost | None:
        return self._agent.check_health()

    def stop(self, grace_seconds: float, graceful: bool) -> None:
        stop_workers([self._agent], grace_seconds, graceful=graceful)
        self._events.put(None)
