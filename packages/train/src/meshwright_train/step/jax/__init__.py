"""A step in JAX. It is always one program, and `compile_step` adds the donation."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from meshwright import UsageError
from meshwright.arrays.jax import compiler_options
from meshwright.modules.jax import Frozen
from meshwright_train.step import Compilation, EvaluationContext, Loss, Models, Reduce, Step
from meshwright_train.step.batches import MicroBatch
from meshwright_train.step.jax.phases import train_phase


def adopt_optimizer(model: Any, optimizer: Any) -> Any:
    if isinstance(optimizer, optax.GradientTransformation):
        return nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    if not isinstance(optimizer, nnx.Optimizer):
        raise UsageError(
            f"An NNX model needs an nnx.Optimizer or an optax transformation, and no {type(optimizer).__name__}."
        )
    return optimizer


class Stepper:
    """Takes a `Step` as one jitted program, and writes the results back into the models and optimizers."""

    def __init__(self, step: Step, compilation: Compilation | None) -> None:
        self._step = step
        self._models = step.models
        self._donates = compilation is not None
        # The graph goes in as a pytree, whose static parts need no hash.
        self._program = jax.jit(self._train_step, static_argnums=1, donate_argnums=(2,) if self._donates else ())

    def __call__(self, micro_batches: list[MicroBatch]) -> dict[str, Any]:
        step = self._step
        objects = {"models": self._models.by_name, "optimizers": step.optimizers}
        graph, frozen, state = cast(Any, nnx.split(objects, Frozen, ...))
        scale_keys = [phase.scale_key for phase in step.phases]
        loss_scales = {key: step.state[key] for key in scale_keys if key in step.state}
        mesh = self._models.run.mesh
        shardings = tuple(x.sharding if mesh and x.committed else None for x in jax.tree.leaves(state))
        if self._donates:
            state = _copy_duplicates(state)
        batches = [micro_batch.batch for micro_batch in micro_batches]
        state, loss_scales, values = self._program(graph, shardings, state, frozen, loss_scales, batches)
        nnx.update(objects, state)
        step.state.update(loss_scales)
        return dict(values)

    def _train_step(
        self, graph: Any, shardings: Any, state: Any, frozen: Any, loss_scales: dict[str, Any], batches: list[Any]
    ) -> Any:
        objects = nnx.merge(graph, state, frozen, copy=True)
        values: dict[str, Any] = {}
        for phase in self._step.phases:
            phase_values, loss_scale = train_phase(
                self._step, phase, objects["models"], objects["optimizers"], loss_scales.get(phase.scale_key), batches
            )
            values |= {phase.prefix + name: value for name, value in phase_values.items()}
            if loss_scale is not None:
                loss_scales = loss_scales | {phase.scale_key: loss_scale}
        self._models.end_step(objects["models"])
        state = nnx.state(objects, nnx.Not(Frozen))
        return _constrain(state, shardings), loss_scales, values


def _constrain(state: Any, shardings: tuple[Any, ...]) -> Any:
    """Left to XLA, the weights could come back sharded otherwise."""
    leaves, structure = jax.tree.flatten(state)
    constrained = [
        jax.lax.with_sharding_constraint(leaf, sharding) if isinstance(sharding, jax.NamedSharding) else leaf
        for leaf, sharding in zip(leaves, shardings, strict=True)
    ]
    return jax.tree.unflatten(structure, constrained)


def _copy_duplicates(state: Any) -> Any:
    """A buffer can be donated only once, and a new optimizer may hold one several times."""
    seen: set[int] = set()

    def copy_if_seen(x: Any) -> Any:
        if id(x) in seen:
            x = jnp.copy(x)
        seen.add(id(x))
        return x

    return jax.tree.map(copy_if_seen, state)


def compile_forward(models: Models, function: Loss, compilation: Compilation) -> Callable[[Any], Any]:
    program = nnx.jit(lambda by_name, batch: function(models.as_given(by_name), batch))
    return partial(program, models.by_name)


def evaluation_context(models: Models, function: Loss, reduce: Reduce) -> EvaluationContext:
    """Only traced copies are put into evaluation mode, so there is none to restore."""

    @partial(jax.jit, compiler_options=compiler_options(models.run.device.platform))
    def eval_step(graph: Any, state: Any, batch: Any) -> Any:
        copies = nnx.merge(graph, state, copy=True)
        for model in copies.values():
            model.eval()
        result = function(models.as_given(copies), batch)
        return reduce(models.run, result, MicroBatch(batch))

    def evaluating() -> Any:
        graph, state = nnx.split(models.by_name)
        return nullcontext(lambda micro_batch: eval_step(graph, state, micro_batch.batch))

    return evaluating
