"""`start`, which sets up this process's run, and `launch`, which starts the workers."""

import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, TypeVar

from meshwright.errors import UsageError
from meshwright.installing import needs_package
from meshwright.plan import Plan
from meshwright.runtime.heartbeats import is_supervised
from meshwright.runtime.run import Run, active
from meshwright.world import World, detect

__all__ = ["MeshSection", "current_run"]

_T = TypeVar("_T")
_log = logging.getLogger("meshwright")


class MeshSection(Protocol):
    """Protocol of the plan's section [mesh], for the packages that may not import meshwright-sharding."""

    def start(self, plan: Plan, framework: str, world: World) -> Run | None:
        """Join the process group and build the mesh. None on one device.

        Args:
            plan: The whole plan.
            framework: "torch" or "jax".
            world: This process's rank, and where the processes meet.
        """

    def start_abstract(self, plan: Plan, devices: list[Any]) -> Run:
        """Start an abstract JAX run, on devices that are only compiled for.

        Args:
            plan: The whole plan.
            devices: The devices of a topology.
        """

    def planner(self) -> ModuleType:
        """The memory planner's module."""


def start(plan: Plan) -> Run:
    """Start a run: join the process group, if there are other processes, and build the plan's mesh.

    Use the result in a `with`. In JAX, call this before the first array is made.

    Args:
        plan: Its `framework`, `device`, [mesh] and [executor] count.
    """
    _check_plan(plan, "start")
    if active.run is not None:
        raise UsageError("A run has already started. Leave its `with` block, or call its close(), first.")
    world = _world(plan)
    if world is None:
        if (workers := _workers(plan)) > 1:
            raise UsageError(
                f"executor.workers = {workers}, but this process is alone. Put the loop into a function and call "
                "meshwright.launch(function, plan), or start the script with torchrun, srun or mpirun."
            )
        world = World()
    only_jax = plan.framework is None and "jax" in sys.modules and "torch" not in sys.modules
    framework = "jax" if only_jax else plan.choose_framework()
    run: Run | None = None
    mesh: MeshSection | None = plan.section("mesh")
    if mesh is not None:
        run = mesh.start(plan, framework, world)
    elif world.size > 1:
        raise UsageError(needs_package(f"A run of {world.size} processes", "sharding"))
    active.run = run or _single_device_run(framework, plan)
    return active.run


def current_run(framework: str, device: Any = None) -> Any:
    """The active run. If none has been started, a `TorchRun` or `JaxRun` on one device, which stays inactive.

    Args:
        framework: That run's framework, "torch" or "jax".
        device: Its device. By default, the best one.
    """
    if active.run is not None:
        return active.run
    run = _single_device_run(framework, Plan())
    if device is not None:
        run.device = device
    return run


def _single_device_run(framework: str, plan: Plan) -> Run:
    if framework == "torch":
        from meshwright.runtime.torch import TorchRun

        return TorchRun(plan)
    from meshwright.runtime.jax import JaxRun

    return JaxRun(plan)


def launch(function: Callable[..., _T], plan: Plan, /, *args: Any) -> list[_T]:
    """Launch a function in each of the executor's workers, and return the results by rank.

    A process that a launcher such as torchrun started is a worker already: it calls the function, and gets a list of
    its own result.

    Args:
        function: Called as `function(plan, *args)`.
        plan: Its [executor] says how many workers there are, and where.
        *args: The function's other arguments.
    """
    _check_plan(plan, "launch")
    world = _world(plan)
    executor = plan.section("executor")
    if executor is None:
        return [function(plan, *args)]
    if world is None:
        results: list[_T] = executor.launch(function, plan, *args)
        return results
    if executor.is_remote and world.rank == 0 and not is_supervised():
        _log.warning('A launcher has started the processes, so executor.name = "%s" has no effect.', executor.name)
    return [function(plan, *args)]


def _check_plan(plan: object, caller: str) -> None:
    if not isinstance(plan, Plan):
        raise UsageError(f"{caller} takes a Plan, not {type(plan).__name__}. Use Plan(...) or Plan.load(path).")


def _workers(plan: Plan) -> int:
    return int(getattr(plan.section("executor"), "workers", 1))


def _world(plan: Plan) -> World | None:
    """The launcher's world. One of a single process, as in an interactive job, leaves the executor free."""
    world = detect()
    if world is not None and is_supervised():
        return world
    executor = plan.section("executor")
    if world is None or (world.size == 1 and _workers(plan) > 1):
        return None
    if executor and executor.is_remote and (world.size == 1 or not world.is_launched):
        return None
    if executor and "workers" in executor.model_fields_set and executor.workers != world.size and not world.delegated:
        raise UsageError(
            f"executor.workers = {executor.workers}, but the launcher started {world.size} processes. "
            f"Set it to {world.size}, or remove the key."
        )
    return world
