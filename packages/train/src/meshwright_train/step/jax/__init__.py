"""A step in JAX. It is always one program, and `compile_step` adds the donation."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from meshwright import UsageError
from meshwright.arrays.jax import compiler_options
from meshwright.modules.jax import Frozen, Observed
from meshwright_train.optimizers.jax.rates import last_rate
from meshwright_train.step import Compilation, Loss, Models, Phase, Step
from meshwright_train.step.batches import Accumulated, Part, Sums, at_least_one, loss_in, mean, weigh
from meshwright_train.step.jax.passes import accumulate, apply, widened


def adopt(model: Any, optimizer: Any) -> Any:
    if isinstance(optimizer, optax.GradientTransformation):
        return nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    if not isinstance(optimizer, nnx.Optimizer):
        raise UsageError(
            f"An NNX model needs an nnx.Optimizer or an optax transformation, and no {type(optimizer).__name__}."
        )
    return optimizer


class Stepper:
    def __init__(self, step: Step, compilation: Compilation | None) -> None:
        self._step = step
        self._models = step.models
        self._run = step.models.run
        self._donates = compilation is not None
        # The graph goes in as a pytree, whose static parts need no hash.
        self._program = jax.jit(self._take, static_argnums=1, donate_argnums=(2,) if self._donates else ())

    def __call__(self, parts: list[Part]) -> dict[str, Any]:
        step = self._step
        objects = {"models": self._models.by_name, "optimizers": self._step.optimizers}
        graph, frozen, state = cast(Any, nnx.split(objects, Frozen, ...))
        scales = {key: step.state[key] for phase in step.phases if (key := phase.scale_key) in step.state}
        places = tuple(x.sharding if self._run.mesh and x.committed else None for x in jax.tree.leaves(state))
        state = _unshared(state) if self._donates else state
        state, scales, values = self._program(graph, places, state, frozen, scales, [part.batch for part in parts])
        nnx.update(objects, state)
        step.state.update(scales)
        return dict(values)

    def _take(self, graph: Any, places: Any, state: Any, frozen: Any, scales: Any, batches: list[Any]) -> Any:
        objects = nnx.merge(graph, state, frozen, copy=True)
        values = dict[str, Any]()
        for phase in self._step.phases:
            key = phase.scale_key
            own, scale = self._train(phase, objects["models"], objects["optimizers"], scales.get(key), batches)
            values |= {phase.prefix + name: x for name, x in own.items()}
            scales = scales if scale is None else scales | {key: scale}
        self._models.end_step(objects["models"])
        leaves, shape = jax.tree.flatten(nnx.state(objects, nnx.Not(Frozen)))
        # Left to XLA, the weights could come back laid out otherwise.
        pairs = zip(leaves, places, strict=True)
        leaves = [
            jax.lax.with_sharding_constraint(x, to) if isinstance(to, jax.NamedSharding) else x for x, to in pairs
        ]
        return jax.tree.unflatten(shape, leaves), scales, values

    def _train(self, phase: Phase, models: Any, optimizers: Any, scale: Any, batches: list[Any]) -> Any:
        wanted = {name: nnx.filterlib.to_predicate(optimizers[name].wrt) for name in phase.models}
        trains = lambda path, x: path[0] in wanted and wanted[path[0]](path[1:], x)  # noqa: E731
        parts: Any = nnx.split(models, trains, Observed, Frozen, ...)
        graph, params, observed, frozen, rest = parts
        loss_scale = 1 if scale is None else scale.value

        def measure(rest: Any, batch: Any, params: Any, observed: Any) -> tuple[Sums, Any]:
            copies = nnx.merge(graph, params, observed, frozen, rest, copy=True)
            sums = weigh(self._run, phase.loss(self._models.as_given(copies), batch), Part(batch))
            after: Any = nnx.state(copies, trains, Observed, Frozen, ...)
            return sums, after[-1]

        def add(carried: Any, batch: Any) -> Any:
            """The later counts are not known yet, so the first that is not 0 divides each, which is mended after."""
            gradients, divisor, observed, rest = carried

            def divisor_with(sums: Sums) -> Any:
                return jnp.where(divisor > 0, divisor, sums["loss"][1].astype(divisor.dtype))

            def weight_of(sums: Sums) -> Any:
                return loss_scale / at_least_one(divisor_with(sums))

            found = accumulate(partial(measure, rest, batch), params, observed, gradients, weight_of)
            gradients, observed, sums, rest = found
            return (gradients, divisor_with(sums), observed, rest), sums

        def loss_at(own: Any) -> Any:
            """For a line search."""
            moved = nnx.merge_state(params, nnx.State({phase.models[0]: own}))
            moved = jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(moved))
            return mean(sum(loss_in(measure(rest, batch, moved, observed)[0]) for batch in batches))

        pairs = {name: (models[name], optimizers[name]) for name in phase.models}

        def update(gradients: Any, loss: Any) -> Any:
            for name, (model, optimizer) in pairs.items():
                search = {"value": loss, "grad": nnx.as_pure(gradients[name]), "value_fn": loss_at}
                takes_more = isinstance(optimizer.tx, optax.GradientTransformationExtraArgs)
                optimizer.update(model, gradients[name], **(search if takes_more else {}))
                if (rate := last_rate(optimizer)) is not None:
                    rates.append(rate + 0)
            return nnx.state(pairs)

        zeros = optax.tree.zeros_like(widened(params))
        rates = list[Any]()
        (gradients, divisor, *others), sums = _fold(add, (zeros, jnp.float32(0), observed, rest), batches)
        nnx.update(models, *others)
        factor = at_least_one(divisor) / at_least_one(sums["loss"][1]) / loss_scale
        former = jax.tree.map(lambda x: x, nnx.state(pairs))
        accumulated = Accumulated(sums, factor, gradients)
        clip_norm = self._step.clip_norm
        state, values = apply(self._run, accumulated, update, former, clip_norm=clip_norm, may_skip=scale is not None)
        nnx.update(pairs, state)
        if rates:
            values.setdefault("lr", rates[0])
        if scale is not None:
            scale = scale.adjust(~values["skipped"])
            values["loss_scale"] = scale.value + 0
        return values, scale


def _fold(add: Callable[[Any, Any], Any], carried: Any, batches: list[Any]) -> Any:
    """Micro-batches of one shape are scanned, so that one at a time takes memory. Also returns the outputs' sums."""
    outputs = []
    for _, group in groupby(sorted(batches, key=_shapes), _shapes):
        if len(alike := list(group)) == 1:
            carried, own = add(carried, alike[0])
        else:
            carried, each = jax.lax.scan(add, carried, jax.tree.map(lambda *x: jnp.stack(x), *alike))
            own = jax.tree.map(lambda x: x.sum(0), each)
        outputs.append(own)
    return carried, jax.tree.map(lambda *x: sum(x), *outputs)


def _shapes(batch: Any) -> list[Any]:
    return [jnp.shape(x) for x in jax.tree.leaves(batch)]


def _unshared(state: Any) -> Any:
    """A buffer can be donated only once, and a fresh optimizer may hold one several times."""
    seen: set[int] = set()

    def own(x: Any) -> Any:
        x = jnp.copy(x) if id(x) in seen else x
        seen.add(id(x))
        return x

    return jax.tree.map(own, state)


def compile_forward(models: Models, function: Loss, compilation: Compilation) -> Callable[[Any], Any]:
    program = nnx.jit(lambda by_name, batch: function(models.as_given(by_name), batch))
    return partial(program, models.by_name)


def measurer(models: Models, function: Loss) -> Any:
    """A context in evaluation mode, which gives the function from a part to its sums. It works on a copy's modes."""

    @partial(jax.jit, compiler_options=compiler_options(models.run.device.platform))
    def measure(graph: Any, state: Any, batch: Any) -> Any:
        copies = nnx.merge(graph, state, copy=True)
        for model in copies.values():
            model.eval()
        return weigh(models.run, function(models.as_given(copies), batch), Part(batch))

    def evaluating() -> Any:
        graph, state = nnx.split(models.by_name)
        return nullcontext(lambda part: measure(graph, state, part.batch))

    return evaluating
