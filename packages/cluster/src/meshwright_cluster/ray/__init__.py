"""The Ray executor. Ray's client runs in a process of its own, so that the caller's is never changed by it."""

import hashlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from meshwright import MeshwrightError, Plan, UsageError
from meshwright.installing import require
from meshwright.options import locate
from meshwright_cluster.local import LocalExecutor, LocalGroup
from meshwright_cluster.options import Supervised, group_sizes
from meshwright_cluster.ray.settings import Slice, client_variables, private_variables, scratch_folder
from meshwright_cluster.records import find_cluster
from meshwright_cluster.workers.groups import Attempt, Group, Outcome
from meshwright_cluster.workers.messages import Assignment, pack
from meshwright_cluster.workers.supervisor import Supervisor


class RayExecutor(Supervised):
    """Runs a function on workers of a Ray cluster, or without an `address` of a private one on this machine.

    `cpus`, `gpus` and `resources` are each worker's. With `tpu`, there is a worker for each host of each slice.
    """

    name: Literal["ray"] = "ray"
    """Workers of a Ray cluster."""
    is_remote: ClassVar[bool] = True

    address: str | None = Field(None, min_length=1)
    """`HOST:PORT`, `auto`, or the name of a cluster that `meshwright cluster up` started. If absent, the Ray that this
    process belongs to, or else a private one on this machine.
    """
    min_workers: int | None = Field(None, gt=0)
    """For elastic training: the fewest workers with which the run goes on. If absent, it needs all."""
    cpus: float = Field(1.0, ge=0)
    """The CPUs for each worker, and also its number of threads."""
    gpus: int | None = Field(None, ge=0)
    """The GPUs for each worker; only JAX can use several. If absent, 1 if `device` is `cuda`, or is `auto` and the
    cluster has any, and without a plan 0.
    """
    tpu: str | None = None
    """A TPU topology, such as `v5e:4x4`. There is then a worker for each host of each slice."""
    slices: int = Field(1, gt=0)
    """How many TPU slices of that topology (multislice)."""
    resources: dict[str, PositiveFloat] = {}  # noqa: RUF012 - pydantic copies it
    """Custom Ray resources for each worker, by name."""
    runtime_env: dict[str, Any] = Field({}, exclude=True)
    """Ray's runtime environment, such as `{ working_dir = "." }`. It is left out of a run's `plan.json`."""
    wait_seconds: float = Field(300.0, gt=0)
    """How long each attempt waits for its resources."""
    preemptions: int = Field(10, ge=0)
    """The most restarts after a worker is preempted, lost or hung."""
    hang_seconds: float = Field(900.0, ge=0)
    """The hang timeout: after this long without a step, the workers count as lost. 0 is no limit."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tpu is not None:
            self._derive_workers(Slice(self.tpu).hosts * self.slices, f"the hosts of {self.slices} x {self.tpu}")
            if self.gpus or self.join == "torch":
                raise ValueError("executor.tpu is for JAX, and goes with neither GPUs nor PyTorch. Remove one.")
        elif self.slices > 1:
            raise ValueError('executor.slices needs a kind of slice. Set executor.tpu, such as "v5e:4x4".')
        if (self.min_workers or 1) > self.workers:
            raise ValueError(f"executor.min_workers is more than the {self.workers} worker(s). Lower it.")
        if reserved := self.resources.keys() & {"CPU", "GPU", "TPU"}:
            raise ValueError(f"executor.resources cannot have {min(reserved)}. Set executor.cpus, gpus or tpu.")
        return self

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return self._run(Assignment(pack(function, *args), self.join), None)

    def launch(self, function: Callable[..., Any], plan: Plan, *args: Any) -> list[Any]:
        cache_name = hashlib.sha256(json.dumps(plan.to_dict()).encode()).hexdigest()[:16]
        return self._run(Assignment(pack(function, plan, *args), self.join, plan.device, cache_name), plan)

    def _run(self, assignment: Assignment, plan: Plan | None) -> list[Any]:
        require("ray")
        if self._framework(plan) == "torch" and (self.tpu or (self.gpus or 0) > 1):
            raise UsageError("In PyTorch a worker drives one GPU, and no TPU. Use more workers, or JAX.")
        sizes = self._group_sizes(plan)
        options = self.model_copy(update={"gpus": self._gpus_per_worker(plan)})
        working_dir = self.runtime_env.get("working_dir")
        if isinstance(working_dir, str):
            located = working_dir if "://" in working_dir else str(locate(working_dir))
            options = options.model_copy(update={"runtime_env": self.runtime_env | {"working_dir": located}})
            assignment = replace(assignment, folder=None)
        return _run_in_client_process(options, sizes, assignment).unwrap()

    def _group_sizes(self, plan: Plan | None) -> list[int]:
        if not self.tpu:
            return group_sizes(self.workers, self.min_workers, 1, plan, self.gpus or 1)
        tpu_slice = Slice(self.tpu)
        return group_sizes(self.workers, self.min_workers, tpu_slice.hosts, plan, tpu_slice.chips_per_host)

    def _gpus_per_worker(self, plan: Plan | None) -> int | None:
        """None leaves it to the cluster: one each, if it has any."""
        if self.gpus is not None:
            return self.gpus
        if plan is None or self.tpu:
            return 0
        device_type = plan.device.partition(":")[0]
        if device_type == "auto":
            return None
        return 1 if device_type == "cuda" else 0


def _run_in_client_process(options: RayExecutor, sizes: list[int], assignment: Assignment) -> Outcome:
    """Start Ray's client as one local worker, with Ray's settings in its environment, and give what it returns."""
    address = options.address or _ambient_address()
    with ExitStack() as stack:
        if address is None:
            scratch = stack.enter_context(scratch_folder())
            environ = private_variables(scratch, options.tpu)
        else:
            scratch = None
            address, token = find_cluster(address)
            environ = client_variables(address, token)
        log_level = logging.getLogger("meshwright").getEffectiveLevel()
        work = pack(_client_main, options, address, scratch, sizes, assignment, log_level)
        supervisor = Supervisor(LocalExecutor(), partial(_start_client, environ), line_prefix="")
        client_outcome = supervisor.supervise(Assignment(work))
    if client_outcome.kind == "lost" and client_outcome.signal is None:
        raise MeshwrightError(f"The connection to Ray at {address or 'this machine'} was lost. Check its head node.")
    workers_outcome: Outcome = replace(client_outcome, rank=None).unwrap()[0]
    return workers_outcome


@contextmanager
def _start_client(environ: dict[str, str], attempt: Attempt) -> Iterator[Group]:
    with LocalGroup(attempt, 1, capture_output=True) as group:
        group.agents[0].start(attempt.assignment, {**os.environ, **environ})
        yield group


def _client_main(*args: Any) -> Outcome:
    from .client import supervise_on_ray  # It imports Ray, which only the client's process may do.

    return supervise_on_ray(*args)


def _ambient_address() -> str | None:
    """The address of the cluster that this process has joined, or that started it."""
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    address = os.environ.get("RAY_ADDRESS", "local")
    return None if address in ("", "local") else address
