"""`start` and `launch`: the processes and devices of a run, and what a training loop asks of them."""

import logging
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, Protocol, TypeVar

from meshwright.errors import UsageError
from meshwright.installing import needs_package
from meshwright.plan import Plan
from meshwright.runtime.heartbeats import is_supervised
from meshwright.runtime.run import Run, active
from meshwright.world import World, detect

__all__ = ["MeshSection", "current"]

_T = TypeVar("_T")
_log = logging.getLogger("meshwright")


class MeshSection(Protocol):
    """What the plan's section [mesh] offers to the packages that may not import meshwright-sharding."""

    def start(self, plan: Plan, framework: str, world: World) -> Run | None:
        """Join the processes and build the mesh. None on one device."""

    def start_abstract(self, plan: Plan, devices: list[Any]) -> Run:
        """Start a JAX run on devices that are only compiled for."""

    def planner(self) -> ModuleType:
        """The memory planner's module."""


def start(plan: Plan) -> Run:
    """Join the other processes, if there are any, and build the plan's mesh. Use it in a `with`.

    In JAX, call it before the first array is made.
    """
    _check_plan(plan, "start")
    if active.run is not None:
        raise UsageError("A run has already started. Leave its `with` block, or call its close(), first.")
    world = _world(plan)
    if world is None and (workers := _workers(plan)) > 1:
        raise UsageError(
            f"executor.workers = {workers}, but this process is alone. Put the loop into a function and call "
            "meshwright.launch(function, plan), or start the script with torchrun, srun or mpirun."
        )
    world = world or World()
    only_jax = plan.framework is None and "jax" in sys.modules and "torch" not in sys.modules
    framework = "jax" if only_jax else plan.choose_framework()
    run: Run | None = None
    mesh: MeshSection | None = plan.section("mesh")
    if mesh is not None:
        run = mesh.start(plan, framework, world)
    elif world.size > 1:
        raise UsageError(needs_package(f"A run of {world.size} processes", "sharding"))
    active.run = run or import_module(f"meshwright.runtime.{framework}").RUN(plan)
    return active.run


def current(framework: str, device: Any = None) -> Any:
    """The started run, or else one on a single device, which stays inactive."""
    if active.run is not None:
        return active.run
    run = import_module(f"meshwright.runtime.{framework}").RUN(Plan())
    run.device = run.device if device is None else device
    return run


def launch(function: Callable[..., _T], plan: Plan, /, *args: Any) -> list[_T]:
    """Call `function(plan, *args)` in each of the executor's workers, and return the results by rank.

    A process that a launcher started is a worker already: it calls the function, and gets its own result.
    """
    _check_plan(plan, "launch")
    world = _world(plan)
    executor = plan.section("executor")
    if world is not None and executor is not None and executor.is_remote and not (world.rank or is_supervised()):
        _log.warning('A launcher has started the processes, so executor.name = "%s" has no effect.', executor.name)
    if world is not None or executor is None:
        return [function(plan, *args)]
    results: list[_T] = executor.launch(function, plan, *args)
    return results


def _check_plan(plan: Any, caller: str) -> None:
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
