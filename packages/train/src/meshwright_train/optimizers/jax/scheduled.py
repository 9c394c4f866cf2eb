"""Accumulation, clipping and a schedule around any optimizer's optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshwright import UsageError, trees
from meshwright.arrays import widen
from meshwright.interfaces import Optimizer
from meshwright.runtime.starting import current
from meshwright_checkpoint.state.stacks import Stack
from meshwright_train.optimizers.factory import CALLS, RATE
from meshwright_train.optimizers.layout import Layout, trained


class ScheduledState(NamedTuple):
    stacks: dict[str, Stack]
    accumulated: dict[str, Any]
    inner: Any
    accumulate: Any
    last_rate: Any


def scheduled(model: Any, options: Optimizer, layout: Layout, factors: Any, accumulate: int) -> Any:
    decaying = layout.decaying(options)
    run = current("jax")
    decays = {path: path in decaying for path in layout.tensors}

    def widened(tree: Any) -> dict[str, Any]:
        """A plain dictionary, which any transformation and mask can take."""
        if odd := (arrays := trained(tree)).keys() ^ decays.keys():
            raise UsageError(f"This optimizer was made for other parameters: they differ in {min(odd)}. Make another.")
        return {path: widen(x) for path, x in arrays.items()}

    def init(params: Any) -> ScheduledState:
        own = {CALLS: jnp.zeros(1, jnp.int32), RATE: jnp.full(1, options.lr, jnp.float32)}
        return ScheduledState(
            {name: Stack(value, (name,)) for name, value in own.items()},
            optax.tree.zeros_like(widened(params)) if accumulate > 1 else {},
            options.for_jax(options.lr, decays).init(widened(params)),
            jnp.int32(accumulate),
            jnp.float32(0),
        )

    def update(gradients: Any, state: ScheduledState, params: Any = None, **unused: Any) -> tuple[Any, ScheduledState]:
        if params is None:
            raise UsageError("This optimizer needs the parameters. Call update(gradients, state, params).")
        calls = state.stacks[CALLS].value
        sums = widened(gradients)
        factor = jnp.asarray(factors)[jnp.minimum(calls[0] // accumulate, len(factors) - 1)]
        rate = (state.stacks[RATE].value[0] * factor).astype(jnp.float32)

        def apply(mean: Any) -> Any:
            mean = run.clip_gradients(mean, options.clip_norm)[0] if options.clip_norm else mean
            updates, inner = options.for_jax(rate, decays).update(mean, state.inner, widened(params))
            return updates, inner, optax.tree.zeros_like(state.accumulated)

        def wait(partial: Any) -> Any:
            return optax.tree.zeros_like(partial), state.inner, partial

        if accumulate > 1:
            sums = optax.tree.add_scale(state.accumulated, 1 / accumulate, sums)
            updates, inner, accumulated = jax.lax.cond((calls[0] + 1) % accumulate == 0, apply, wait, sums)
        else:
            updates, inner, accumulated = apply(sums)
        stacks = state.stacks | {CALLS: state.stacks[CALLS].replace(value=calls + 1)}
        state = ScheduledState(stacks, accumulated, inner, state.accumulate, rate)
        return trees.map_arrays(lambda path, _: updates[path], gradients), state

    return optax.GradientTransformationExtraArgs(init, update)
