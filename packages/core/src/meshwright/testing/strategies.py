"""The sharding strategies' suite: a mesh must change no result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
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
from meshwright.runtime.run import Run, outside_run
from meshwright.runtime.starting import current_run, launch, start
from meshwright.testing import model as tiny


def check_strategy(name: str, plan: Plan) -> None:
    """Assert that a tiny transformer trains under a sharding strategy as it does on one device.

    The model has attention with 4 key heads, an MLP and 4 experts, and a micro-batch has 4 sequences of 16 tokens.
    Three steps accumulate, clip and update. Their losses and gradient norms, and what they did to each weight, are
    compared. A strategy whose work changes no module, parameter or attribute of the run fails, unless in JAX the
    partition rules put a parameter on its axis.

    Args:
        name: The strategy's name.
        plan: A plan that calls for it. Its executor starts the workers. Called in each of several workers, the suite
            uses those, which saves starting them for every plan. In JAX, several devices of one process serve too.
    """
    registry().find("strategies", name)
    launch(_compare, plan.replace({"framework": plan.choose_framework()}), name)


def _compare(plan: Plan, name: str) -> None:
    with start(plan) as run:
        axis = registry().find("strategies", name).description.axis
        assert run.mesh is not None, "The plan has one device, which shows nothing. Set executor.workers."
        assert axis is None or run.mesh.sizes.get(axis, 1) > 1, f"The plan does not call for {name}. Set mesh.{axis}."
        with _watching(name) as effects:
            got = _train(run, plan)
        with outside_run():
            wanted = _on_one_device(run.framework, run.device)
    assert got.keys() == wanted.keys(), f"{name} must keep the parameters' names: {got.keys() ^ wanted.keys()}"
    for label, value in wanted.items():
        assert_close(got[label], value, 1e-4, label=f"With {name} on {run.mesh}, in rank {run.rank}, {label}")
    assert any(effects), f"{name} did nothing to the model or the run, so the plan does not call for it"


@contextmanager
def _watching(name: str) -> Iterator[list[bool]]:
    """A context that gives a list, which will say for each time that the strategy worked whether it had an effect."""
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

    position = provided.index(entry.description)
    provided[position] = replace(entry.description, target=watched)
    try:
        yield effects
    finally:
        provided[position] = entry.description


def _snapshot(sharding: Sharding) -> list[Any]:
    """The run, the modules and the parameters, and what their attributes hold, two levels deep."""
    if sharding.framework == "torch":
        parameters = list(sharding.model.parameters())  # Not detached, since hooks on them count.
    else:
        parameters = [item.value for item in backend("jax").parameters(sharding.model).values()]
    modules = [module for _, module in walk(sharding.model)]
    objects: list[Any] = []
    for owner in (sharding.run, *modules, *parameters):
        objects += [owner, type(owner)]
        hooks = [getattr(owner, name, None) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")]
        for value in (*getattr(owner, "__dict__", {}).values(), *hooks):
            objects.append(value)
            if isinstance(value, dict):
                objects += value.values()
            elif isinstance(value, list | set):
                objects += value
    return objects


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
    return _train(current_run(framework, device), None)


def _train(run: Run, plan: Plan | None) -> dict[str, Array]:
    """By label, each step's loss and gradient norm, and each weight's change. With no plan, nothing is prepared."""
    framework = tiny.backend(run.framework)
    model = framework.module(tiny.Model)(framework)
    modules = backend_of(model)

    def weights() -> dict[str, Array]:
        return {path: modules.to_numpy(item.value).copy() for path, item in modules.parameters(model).items()}

    initial = weights()
    if plan is None:
        modules.move(model, run.device)
    else:
        model = prepare(model, plan)
    results: dict[str, Array] = {}
    for step, (loss, norm) in enumerate(framework.train(run, model, tiny.batches()), 1):
        results[f"the loss of step {step}"] = loss
        results[f"the gradient norm of step {step}"] = norm
    for path, value in weights().items():
        results[f"the change of {path}"] = value - initial.get(path, 0)
    return results
