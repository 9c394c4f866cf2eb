"""Holds a strategy to the promise that a mesh changes no result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from meshwright.arrays import Array
from meshwright.descriptions import Strategy
from meshwright.interfaces import Sharding
from meshwright.kernels.comparison import assert_close
from meshwright.modules import backend, backend_of, walk
from meshwright.plan import Plan
from meshwright.preparation import prepare
from meshwright.registry import registry
from meshwright.runtime.run import outside_run
from meshwright.runtime.starting import current, launch, start
from meshwright.testing.model import Model, batches


def check_strategy(name: str, plan: Plan) -> None:
    """Assert that a tiny transformer trains under this plan, which calls for that strategy, as on one device.

    The model has attention with 4 key heads, an MLP and 4 experts, and a micro-batch 4 rows of 16 tokens. Three steps
    accumulate, clip and update. Their losses and gradient norms, and what they did to each weight, are compared.
    A strategy whose work changes no module, parameter or attribute of the run fails, unless in JAX the partition rules
    put a parameter on its axis.

    The plan's executor starts the workers. Called in each of several workers, it uses those, which saves starting
    them for every plan. In JAX, several devices of one process serve too.
    """
    registry().find("strategies", name)
    launch(_compare, plan.replace({"framework": plan.choose_framework()}), name)


def _compare(plan: Plan, name: str) -> None:
    with start(plan) as run:
        axis = registry().find("strategies", name).description.axis
        assert run.mesh is not None, "The plan has one device, which shows nothing. Set executor.workers."
        assert axis is None or run.mesh.sizes.get(axis, 1) > 1, f"The plan does not call for {name}. Set mesh.{axis}."
        with _watching(name) as effects:
            found = _train(run, plan)
        with outside_run():
            wanted = _on_one_device(run.framework, run.device)
    assert found.keys() == wanted.keys(), f"{name} must keep the parameters' names: {found.keys() ^ wanted.keys()}"
    for label, value in wanted.items():
        assert_close(found[label], value, 1e-4, label=f"With {name} on {run.mesh}, in rank {run.rank}, {label}")
    assert any(effects), f"{name} did nothing to the model or the run, so the plan does not call for it"


@contextmanager
def _watching(name: str) -> Iterator[list[bool]]:
    """Gives a list that will say whether the strategy had an effect."""
    entry = registry().find("strategies", name)
    strategy = entry.load()
    provided = entry.plugin.provides["strategies"]
    effects: list[bool] = []

    def watched(sharding: Sharding) -> Callable[[], None]:
        work = strategy(sharding)

        def watched_work() -> None:
            before = _snapshot(sharding)
            if work is not None:
                work()
            effects.append(_has_changed(before, _snapshot(sharding)) or _is_done_by_xla(entry.description, sharding))

        return watched_work

    place = provided.index(entry.description)
    provided[place] = replace(entry.description, target=watched)
    try:
        yield effects
    finally:
        provided[place] = entry.description


def _snapshot(sharding: Sharding) -> list[Any]:
    """The run, the modules and the parameters, and what their attributes hold, two levels deep."""
    if sharding.framework == "torch":
        parameters = list(sharding.model.parameters())  # Not detached, since hooks on them count.
    else:
        parameters = [item.value for item in backend("jax").parameters(sharding.model).values()]
    modules = [module for _, module in walk(sharding.model)]
    found: list[Any] = []
    for owner in (sharding.run, *modules, *parameters):
        found += [owner, type(owner)]
        hooks = [getattr(owner, name, None) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")]
        for value in (*getattr(owner, "__dict__", {}).values(), *hooks):
            found.append(value)
            if isinstance(value, dict):
                found += value.values()
            elif isinstance(value, list | set):
                found += value
    return found


def _has_changed(before: list[Any], after: list[Any]) -> bool:
    return len(before) != len(after) or any(old is not new for old, new in zip(before, after, strict=True))


def _is_done_by_xla(strategy: Strategy, sharding: Sharding) -> bool:
    """In JAX, that its axis splits a parameter or the batch may be all that there is to a strategy."""
    if sharding.framework != "jax" or strategy.axis is None:
        return False
    assert sharding.run is not None
    batch = sharding.run.shard_batch(np.zeros((sharding.mesh.devices,) * 2))
    specs = list(sharding.specs.values())
    if strategy.name == strategy.axis:
        specs.append(backend("jax").spec_of(batch))
    return any(strategy.axis in axes for spec in specs for axes in spec)


@cache
def _on_one_device(framework: str, device: Any) -> dict[str, Array]:
    return _train(current(framework, device), None)


def _train(run: Any, plan: Plan | None) -> dict[str, Array]:
    half: Any = import_module(f"meshwright.testing.model.{run.framework}")
    model = half.module(Model)(half)
    backend = backend_of(model)

    def weights() -> dict[str, Array]:
        return {path: backend.to_numpy(item.value).copy() for path, item in backend.parameters(model).items()}

    first = weights()
    if plan is None:
        backend.move(model, run.device)
    else:
        model = prepare(model, plan)
    found: dict[str, Array] = {}
    for step, (loss, norm) in enumerate(half.train(run, model, batches()), 1):
        found |= {f"the loss of step {step}": loss, f"the gradient norm of step {step}": norm}
    return found | {f"the change of {path}": value - first.get(path, 0) for path, value in weights().items()}
