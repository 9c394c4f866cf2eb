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
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayError
from ray.util import tpu
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from meshwright import MeshwrightError
from meshwright.cli import logging_to_stderr
from meshwright_cluster.errors import PreemptionError
from meshwright_cluster.local import thread_variables, usable_cores
from meshwright_cluster.ray import RayExecutor
from meshwright_cluster.ray.actor import WorkerAgentActor
from meshwright_cluster.ray.connecting import connect
from meshwright_cluster.ray.reserving import Reservations
from meshwright_cluster.ray.settings import Slice
from meshwright_cluster.workers.agent import Site, host_defaults, world_variables
from meshwright_cluster.workers.groups import Attempt, Group, Outcome
from meshwright_cluster.workers.messages import Assignment, Lost, Order
from meshwright_cluster.workers.supervisor import Supervisor

# How long a live host may take to answer, and to start an actor, whose runtime environment it may install first.
_REPLY_TIMEOUT_SECONDS = 60.0
_START_TIMEOUT_SECONDS = 900.0
_log = logging.getLogger("meshwright.cluster")


class _PlacedActor(NamedTuple):
    actor: Any
    site: Site
    gpu_ids: list[str]


def supervise_on_ray(
    options: RayExecutor,
    address: str | None,
    scratch: Path | None,
    sizes: list[int],
    assignment: Assignment,
    log_level: int,
) -> Outcome:
    """Run an assignment on Ray's workers until it ends or its budgets are spent.

    Args:
        options: The executor.
        address: The cluster's. None starts a private one.
        scratch: The folder of a private cluster.
        sizes: The numbers of workers that will do, largest first.
        assignment: What the workers run.
        log_level: The caller's.
    """
    with logging_to_stderr(log_level), ExitStack() as stack:
        stack.callback(ray.shutdown)
        threads: dict[str, str] = {}
        if address is None:
            if "cpus" not in options.model_fields_set and "OMP_NUM_THREADS" not in os.environ:
                threads = dict(thread_variables(options.workers))
            _start_private_cluster(options, scratch)
        else:
            connect(address, options.runtime_env, options.wait_seconds)
        reservations = Reservations(options, sizes)
        if address is None:
            reservations.check_possible()
        elif options.gpus is None and "GPU" not in reservations.bundle:
            _log.warning('The cluster has no GPU now, so this runs on CPUs. Set device = "cuda" to wait, or "cpu".')
        return Supervisor(options, partial(_start_group, reservations, threads)).supervise(assignment)


def _start_private_cluster(options: RayExecutor, scratch: Path | None) -> None:
    # As under the local executor, there may be more workers than cores.
    cpus = max(usable_cores(), math.ceil(options.cpus * options.workers))
    connect(
        "local",
        options.runtime_env,
        options.wait_seconds,
        num_cpus=cpus,
        include_dashboard=False,
        object_store_memory=2**27,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(scratch),
    )


@contextmanager
def _start_group(reservations: Reservations, threads: dict[str, str], attempt: Attempt) -> Iterator[Group]:
    with ExitStack() as stack:
        placement_group = stack.enter_context(reservations.reserve(attempt.pause))
        actors = _create_actors(placement_group, reservations.bundle)
        for actor in actors:
            stack.callback(ray.kill, actor)
        workers = _in_rank_order(actors, placement_group, attempt)
        size = len(workers)
        is_short = size < reservations.sizes[0]
        if is_short:
            _log.warning("Running on %d of %d workers, until more are free.", size, reservations.sizes[0])
        can_grow = stack.enter_context(reservations.watch_for_growth(size))
        group = _ActorGroup([worker.actor for worker in workers], attempt, can_grow)
        assignment = ray.put(replace(attempt.assignment, is_short=is_short))
        worlds = world_variables([worker.site for worker in workers])
        calls = []
        for rank, worker in enumerate(workers):
            devices = _device_variables(workers, rank, reservations.slice)
            environ = threads | devices | attempt.environ | worlds[rank]
            calls.append(worker.actor.start.remote(assignment, host_defaults(worker.site), environ))
        _await_startup_calls(calls, placement_group, attempt)
        group.start_relaying()
        yield group


def _create_actors(placement_group: Any, bundle: dict[str, float]) -> list[Any]:
    """An actor in each bundle of the placement group."""
    actor_class: Any = ray.remote(WorkerAgentActor)
    other_resources = {name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU")}
    return [
        actor_class.options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            resources=other_resources,
            max_concurrency=4,
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, bundle_index),
        ).remote()
        for bundle_index in range(placement_group.bundle_count)
    ]


def _in_rank_order(actors: list[Any], placement_group: Any, attempt: Attempt) -> list[_PlacedActor]:
    """Ask the actors where they are, and make a host's neighbours. Those of TPU slices are in order already."""
    answers = _await_startup_calls([actor.prepare_site.remote() for actor in actors], placement_group, attempt)
    workers = [_PlacedActor(actor, site, gpu_ids) for actor, (site, gpu_ids) in zip(actors, answers, strict=True)]
    nodes = [worker.site.node for worker in workers]
    return sorted(workers, key=lambda worker: nodes.index(worker.site.node))


def _device_variables(workers: list[_PlacedActor], rank: int, tpu_slice: Slice | None) -> dict[str, str]:
    # All of the group's GPUs on a host are visible, as NCCL needs, and each process takes its share.
    node = workers[rank].site.node
    gpu_ids = [gpu_id for worker in workers if worker.site.node == node for gpu_id in worker.gpu_ids]
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)}
    if tpu_slice is not None:
        variables |= _tpu_variables([worker.site.address for worker in workers], rank, tpu_slice.hosts)
    return variables


def _tpu_variables(addresses: list[str], rank: int, hosts_per_slice: int) -> dict[str, str]:
    slice_id, worker_id = divmod(rank, hosts_per_slice)
    slice_addresses = addresses[slice_id * hosts_per_slice : (slice_id + 1) * hosts_per_slice]
    variables: dict[str, str] = tpu.get_jax_env_vars(slice_addresses, worker_id)
    if len(addresses) > hosts_per_slice:
        variables |= tpu.get_tpu_coordinator_env_vars(addresses[0], len(addresses) // hosts_per_slice, slice_id)
    return variables


def _await_startup_calls(calls: list[Any], placement_group: Any, attempt: Attempt) -> list[Any]:
    """`ray.get`, with checks: an actor whose node is lost before it exists would wait for another without end."""
    pending = calls
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    try:
        while pending:
            ready, pending = ray.wait(pending, num_returns=len(pending), timeout=0.5)
            ray.get(ready)
            attempt.pause()
            if pending and ray.util.placement_group_table(placement_group)["state"] != "CREATED":
                raise PreemptionError("A worker's node was lost while the workers started.")
            if time.monotonic() > deadline:
                raise PreemptionError(f"{len(pending)} worker(s) did not start within {_START_TIMEOUT_SECONDS:g} s.")
        return list(ray.get(calls))
    except RayError as error:
        if isinstance(error, RayActorError) and not error.actor_init_failed:
            raise PreemptionError("A worker's node was lost while the workers started.") from error
        if isinstance(error, ray.exceptions.ActorUnschedulableError):
            raise PreemptionError("A worker's resources were lost while the workers started.") from error
        raise MeshwrightError(
            f"Ray cannot start a worker. Check that every host has the same packages.\n{error}"
        ) from None


class _ActorGroup(Group):
    """Workers whose agents are Ray actors, by rank."""

    def __init__(self, actors: list[Any], attempt: Attempt, can_grow: Callable[[], bool]) -> None:
        self.size = len(actors)
        self._actors = actors
        self._attempt = attempt
        self._can_grow = can_grow
        self._relay_thread = threading.Thread(target=self._relay_events, daemon=True)
        self._stopped = threading.Event()
        self._lost_ranks: set[int] = set()

    def start_relaying(self) -> None:
        self._relay_thread.start()

    def send(self, order: Order) -> None:
        for actor in self._actors:
            actor.send.remote(order)

    def can_grow(self) -> bool:
        return self._can_grow()

    def check_health(self) -> None:
        calls = [actor.check_health.remote() for actor in self._actors]
        ray.wait(calls, num_returns=len(calls), timeout=_REPLY_TIMEOUT_SECONDS)
        for rank, call in enumerate(calls):
            try:
                if lost := ray.get(call, timeout=0):
                    self._attempt.emit(rank, lost)
            except RayError:
                self._mark_lost(rank)

    def stop(self, grace_seconds: float, *, graceful: bool) -> None:
        live_actors = [actor for rank, actor in enumerate(self._actors) if rank not in self._lost_ranks]
        if live_actors:
            calls = [actor.stop.remote(grace_seconds, graceful) for actor in live_actors]
            ray.wait(calls, num_returns=len(calls), timeout=grace_seconds + 5)
        self._relay_thread.join(1)
        self._stopped.set()
        self._relay_thread.join()

    def _mark_lost(self, rank: int) -> None:
        self._lost_ranks.add(rank)
        self._attempt.emit(rank, Lost("was lost with its node or its actor"))

    def _relay_events(self) -> None:
        """Keep one call of `events` open on each actor, until it has given its last."""
        rank_by_call = {actor.events.remote(): rank for rank, actor in enumerate(self._actors)}
        while rank_by_call and not self._stopped.is_set():
            ready, _ = ray.wait(list(rank_by_call), timeout=0.1)
            for call in ready:
                rank = rank_by_call.pop(call)
                try:
                    events = ray.get(call)
                except RayError:
                    self._mark_lost(rank)
                    continue
                for event in filter(None, events):
                    self._attempt.emit(rank, event)
                if None not in events:
                    rank_by_call[self._actors[rank].events.remote()] = rank
