"""Ray's client process: it connects, and supervises groups of actors."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.util import tpu
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from meshwright import MeshwrightError
from meshwright.cli import logging_to_stderr
from meshwright_cluster.errors import PreemptionError
from meshwright_cluster.local import cores, threads_for
from meshwright_cluster.ray import RayExecutor
from meshwright_cluster.ray.actor import KeeperActor
from meshwright_cluster.ray.connecting import connect
from meshwright_cluster.ray.reserving import Reservations
from meshwright_cluster.workers.agent import Site, host_defaults, world_variables
from meshwright_cluster.workers.groups import Group, Outcome, Start
from meshwright_cluster.workers.messages import Assignment, Lost, Order
from meshwright_cluster.workers.supervisor import Supervisor

# Seconds that a live host may take to answer, and to start an actor, whose runtime environment it may install first.
_ANSWERING = 60.0
_STARTING = 900.0
_log = logging.getLogger("meshwright.cluster")


def drive(
    options: RayExecutor,
    address: str | None,
    scratch: Path | None,
    sizes: list[int],
    assignment: Assignment,
    level: int,
) -> Outcome:
    with logging_to_stderr(level), ExitStack() as stack:
        stack.callback(ray.shutdown)
        threads: dict[str, str] = {}
        if address is not None:
            connect(address, options.runtime_env, options.wait_seconds)
        else:
            if "cpus" not in options.model_fields_set and "OMP_NUM_THREADS" not in os.environ:
                threads = dict(threads_for(options.workers))
            # As under the local executor, there may be more workers than cores.
            cpus = max(cores(), math.ceil(options.cpus * options.workers))
            private = {
                "num_cpus": cpus,
                "include_dashboard": False,
                "object_store_memory": 2**27,
                "_temp_dir": str(scratch),
            }
            connect("local", options.runtime_env, options.wait_seconds, _node_ip_address="127.0.0.1", **private)
        reservations = Reservations(options, sizes)
        if address is None:
            reservations.check_possible()
        elif options.gpus is None and "GPU" not in reservations.bundle:
            _log.warning('The cluster has no GPU now, so this runs on CPUs. Set device = "cuda" to wait, or "cpu".')
        return Supervisor(options, partial(_group, reservations, threads)).supervise(assignment)


@contextmanager
def _group(reservations: Reservations, threads: dict[str, str], start: Start) -> Iterator[Group]:
    with ExitStack() as stack:
        placement = stack.enter_context(reservations.reserve(start.pause))
        bundle = reservations.bundle
        size = placement.bundle_count
        others = {key: x for key, x in bundle.items() if key not in ("CPU", "GPU")}
        amounts = {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0), "resources": others}
        kind: Any = ray.remote(KeeperActor)
        actors = [
            kind.options(
                **amounts, max_concurrency=4, scheduling_strategy=PlacementGroupSchedulingStrategy(placement, i)
            ).remote()
            for i in range(size)
        ]
        for actor in actors:
            stack.callback(ray.kill, actor)
        found = _answers([actor.site.remote() for actor in actors], start, placement)
        # A host's workers become neighbours. Those of TPU slices are in order already.
        nodes = [site.node for site, _ in found]
        order = sorted(range(size), key=lambda i: nodes.index(nodes[i]))
        actors = [actors[i] for i in order]
        sites = [found[i][0] for i in order]
        gpus = [found[i][1] for i in order]
        if is_short := size < reservations.sizes[0]:
            _log.warning("Running on %d of %d workers, until more are free.", size, reservations.sizes[0])
        group = _Actors(actors, start, stack.enter_context(reservations.growth(size)))
        assignment = ray.put(replace(start.assignment, is_short=is_short))
        calls = []
        for rank, world in enumerate(world_variables(sites)):
            # All of the group's GPUs on a host are visible, as NCCL needs, and each process takes its share.
            near = [gpu for site, own in zip(sites, gpus, strict=True) if site.node == sites[rank].node for gpu in own]
            devices = {"CUDA_VISIBLE_DEVICES": ",".join(near)}
            devices |= _tpu_variables(sites, rank, reservations.slice.hosts) if reservations.slice else {}
            environ = threads | devices | start.environ | world
            calls.append(actors[rank].start.remote(assignment, host_defaults(sites[rank]), environ))
        _answers(calls, start, placement)
        group.listen()
        yield group


def _tpu_variables(sites: list[Site], rank: int, hosts: int) -> dict[str, str]:
    number, worker = divmod(rank, hosts)
    variables: dict[str, str] = tpu.get_jax_env_vars([site.address for site in sites[number * hosts :][:hosts]], worker)
    if len(sites) > hosts:
        variables |= tpu.get_tpu_coordinator_env_vars(sites[0].address, len(sites) // hosts, number)
    return variables


def _answers(calls: list[Any], start: Start, placement: Any) -> list[Any]:
    """An actor whose node is lost before it exists would wait for another without end."""
    waiting = calls
    deadline = time.monotonic() + _STARTING
    try:
        while waiting:
            ready, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=0.5)
            ray.get(ready)
            start.pause()
            if waiting and ray.util.placement_group_table(placement)["state"] != "CREATED":
                raise PreemptionError("A worker's node was lost while the workers started.")
            if time.monotonic() > deadline:
                raise PreemptionError(f"{len(waiting)} worker(s) did not start within {_STARTING:g} s.")
        return list(ray.get(calls))
    except RayError as error:
        if isinstance(error, RayActorError) and not error.actor_init_failed:
            raise PreemptionError("A worker's node was lost while the workers started.") from error
        if isinstance(error, ray.exceptions.ActorUnschedulableError):
            raise PreemptionError("A worker's resources were lost while the workers started.") from error
        raise MeshwrightError(
            f"Ray cannot start a worker. Check that every host has the same packages.\n{error}"
        ) from None


class _Actors(Group):
    def __init__(self, actors: list[Any], start: Start, can_grow: Callable[[], bool]) -> None:
        self.size = len(actors)
        self._actors = actors
        self._start = start
        self._can_grow = can_grow
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._is_over = threading.Event()
        self._lost: set[int] = set()

    def listen(self) -> None:
        self._thread.start()

    def tell(self, order: Order) -> None:
        for actor in self._actors:
            actor.tell.remote(order)

    def can_grow(self) -> bool:
        return self._can_grow()

    def call_roll(self) -> None:
        calls = [actor.answer.remote() for actor in self._actors]
        ray.wait(calls, num_returns=len(calls), timeout=_ANSWERING)
        for rank, call in enumerate(calls):
            try:
                if lost := ray.get(call, timeout=0):
                    self._start.emit(rank, lost)
            except RayError:
                self._lose(rank)

    def stop(self, grace: float, *, gently: bool) -> None:
        if calls := [actor.stop.remote(grace, gently) for i, actor in enumerate(self._actors) if i not in self._lost]:
            ray.wait(calls, num_returns=len(calls), timeout=grace + 5)
        self._thread.join(1)
        self._is_over.set()
        self._thread.join()

    def _lose(self, rank: int) -> None:
        self._lost.add(rank)
        self._start.emit(rank, Lost("was lost with its node or its actor"))

    def _pump(self) -> None:
        calls = {actor.events.remote(): rank for rank, actor in enumerate(self._actors)}
        while calls and not self._is_over.is_set():
            for call in ray.wait(list(calls), timeout=0.1)[0]:
                rank = calls.pop(call)
                try:
                    events = ray.get(call)
                except RayError:
                    self._lose(rank)
                    continue
                for event in filter(None, events):
                    self._start.emit(rank, event)
                if None not in events:
                    calls[self._actors[rank].events.remote()] = rank
