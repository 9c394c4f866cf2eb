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
from importlib import import_module
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from meshwright import MeshwrightError, Plan, UsageError
from meshwright.installing import require
from meshwright.options import locate
from meshwright_cluster.local import LocalExecutor, LocalGroup
from meshwright_cluster.options import Supervised, group_sizes
from meshwright_cluster.ray.settings import Slice, client_variables, private_variables, scratch_folder
from meshwright_cluster.records import find_cluster
from meshwright_cluster.workers.groups import Group, Outcome, Start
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
    """The fewest workers with which the run goes on. If absent, it needs all."""
    cpus: float = Field(1.0, ge=0)
    """For each worker, and also its number of threads."""
    gpus: int | None = Field(None, ge=0)
    """For each worker; only JAX can use several. If absent, 1 if `device` is `cuda`, or is `auto` and the cluster has
    any, and without a plan 0.
    """
    tpu: str | None = None
    """A topology such as `v5e:4x4`. There is then a worker for each host of each slice."""
    slices: int = Field(1, gt=0)
    """How many slices of that topology."""
    resources: dict[str, PositiveFloat] = {}  # noqa: RUF012 - pydantic copies it
    """Further Ray resources for each worker, by name."""
    runtime_env: dict[str, Any] = Field({}, exclude=True)
    """Ray's runtime environment, such as `{ working_dir = "." }`. It is left out of a run's `plan.json`."""
    wait_seconds: float = Field(300.0, gt=0)
    """How long each start waits for its resources."""
    preemptions: int = Field(10, ge=0)
    """New starts allowed after a worker is lost or hangs."""
    hang_seconds: float = Field(900.0, ge=0)
    """The longest time without a step, after which the workers count as lost. 0 is no limit."""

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
        if named := self.resources.keys() & {"CPU", "GPU", "TPU"}:
            raise ValueError(f"executor.resources cannot have {min(named)}. Set executor.cpus, gpus or tpu.")
        return self

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return self._run(Assignment(pack(function, *args), self.join), None)

    def launch(self, function: Callable[..., Any], plan: Plan, *args: Any) -> list[Any]:
        cache = hashlib.sha256(json.dumps(plan.to_dict()).encode()).hexdigest()[:16]
        return self._run(Assignment(pack(function, plan, *args), self.join, plan.device, cache), plan)

    def _run(self, assignment: Assignment, plan: Plan | None) -> list[Any]:
        require("ray")
        framework = self.join or (plan and plan.framework)
        if framework == "torch" and (self.tpu or (self.gpus or 0) > 1):
            raise UsageError("In PyTorch a worker drives one GPU, and no TPU. Use more workers, or JAX.")
        unit, devices = (Slice(self.tpu).hosts, Slice(self.tpu).chips_each) if self.tpu else (1, self.gpus or 1)
        sizes = group_sizes(self.workers, self.min_workers, unit, plan, devices)
        # None leaves it to the cluster: one each, if it has any.
        gpus = {"auto": None, "cuda": 1}.get(plan.device.partition(":")[0], 0) if plan and not self.tpu else 0
        options = self.model_copy(update={"gpus": gpus if self.gpus is None else self.gpus})
        if isinstance(folder := self.runtime_env.get("working_dir"), str):
            located = folder if "://" in folder else str(locate(folder))
            options = options.model_copy(update={"runtime_env": self.runtime_env | {"working_dir": located}})
            assignment = replace(assignment, folder=None)
        with ExitStack() as stack:
            if (address := self.address or _ambient_address()) is None:
                scratch = stack.enter_context(scratch_folder())
                environ = private_variables(scratch, self.tpu)
            else:
                address, token = find_cluster(address)
                scratch = None
                environ = client_variables(address, token)
            level = logging.getLogger("meshwright").getEffectiveLevel()
            work = pack(_drive, options, address, scratch, sizes, assignment, level)
            client = Supervisor(LocalExecutor(), partial(_client, environ), mark="").supervise(Assignment(work))
        if client.kind == "lost" and client.signal is None:
            raise MeshwrightError(
                f"The connection to Ray at {address or 'this machine'} was lost. Check its head node."
            )
        outcome: Outcome = replace(client, rank=None).deliver()[0]
        return outcome.deliver()


@contextmanager
def _client(environ: dict[str, str], start: Start) -> Iterator[Group]:
    with LocalGroup(start, 1, captures=True) as group:
        group.keepers[0].start(start.assignment, {**os.environ, **environ})
        yield group


def _drive(*args: Any) -> Outcome:
    outcome: Outcome = import_module(f"{__name__}.client").drive(*args)
    return outcome


def _ambient_address() -> str | None:
    """That of the cluster which this process has joined, or which started it."""
    if (ray := sys.modules.get("ray")) is not None and ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    return None if (address := os.environ.get("RAY_ADDRESS", "local")) in ("", "local") else address
