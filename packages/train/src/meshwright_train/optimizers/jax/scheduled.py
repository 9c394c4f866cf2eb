"""Gradient accumulation, clipping and a schedule around any optimizer's optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshwright import UsageError, trees
from meshwright.arrays import widen
from meshwright.interfaces import Optimizer
from meshwright.runtime.starting import current_run
from meshwright_checkpoint.state.stacks import Stack
from meshwright_train.optimizers.factory import CALLS, LEARNING_RATE
from meshwright_train.optimizers.layout import Layout, trainable_parameters


class ScheduledState(NamedTuple):
    """The optax state of `make_optimizer`'s transformation.

    Attributes:
        stacks: The number of calls and the full learning rate, under the names that PyTorch's have too.
        accumulated: The gradients since the last update. Empty without gradient accumulation.
        inner: The state of the optimizer itself.
        accumulate: The number of calls in one update.
        last_rate: The scheduled learning rate of the last call.
    """

    stacks: dict[str, Stack]
    accumulated: dict[str, Any]
    inner: Any
    accumulate: Any
    last_rate: Any


def make_scheduled(model: Any, options: Optimizer, layout: Layout, factors: Any, accumulate: int) -> Any:
    decaying = layout.decaying(options)
    decays = {path: path in decaying for path in layout.tensors}
    run = current_run("jax")

    def flatten_and_widen(tree: Any) -> dict[str, Any]:
        """A plain dictionary, which any transformation and mask can take."""
        arrays = trainable_parameters(tree)
        if differing := arrays.keys() ^ decays.keys():
            raise UsageError(
                f"This optimizer was made for other parameters: they differ in {min(differing)}. Make another."
            )
        return {path: widen(x) for path, x in arrays.items()}

    def init(params: Any) -> ScheduledState:
        stacks = {
            CALLS: Stack(jnp.zeros(1, jnp.int32), (CALLS,)),
            LEARNING_RATE: Stack(jnp.full(1, options.lr, jnp.float32), (LEARNING_RATE,)),
        }
        return ScheduledState(
            stacks=stacks,
            accumulated=optax.tree.zeros_like(flatten_and_widen(params)) if accumulate > 1 else {},
            inner=options.for_jax(options.lr, decays).init(flatten_and_widen(params)),
            accumulate=jnp.int32(accumulate),
            last_rate=jnp.float32(0),
        )

    def update(gradients: Any, state: ScheduledState, params: Any = None, **unused: Any) -> tuple[Any, ScheduledState]:
        if params is None:
            raise UsageError("This optimizer needs the parameters. Call update(gradients, state, params).")
        calls = state.stacks[CALLS].value
        flat_gradients = flatten_and_widen(gradients)
        factor = jnp.asarray(factors)[jnp.minimum(calls[0] // accumulate, len(factors) - 1)]
        rate = (state.stacks[LEARNING_RATE].value[0] * factor).astype(jnp.float32)

        # Both return the updates, the inner state, and the accumulated gradients.
        def apply(mean: Any) -> Any:
            if options.clip_norm:
                mean, _ = run.clip_gradients(mean, options.clip_norm)
            updates, inner = options.for_jax(rate, decays).update(mean, state.inner, flatten_and_widen(params))
            return updates, inner, optax.tree.zeros_like(state.accumulated)

        def only_accumulate(partial_mean: Any) -> Any:
            return optax.tree.zeros_like(partial_mean), state.inner, partial_mean

        if accumulate > 1:
            flat_gradients = optax.tree.add_scale(state.accumulated, 1 / accumulate, flat_gradients)
            is_update = (calls[0] + 1) % accumulate == 0
            updates, inner, accumulated = jax.lax.cond(is_update, apply, only_accumulate, flat_gradients)
        else:
            updates, inner, accumulated = apply(flat_gradients)
        stacks = state.stacks | {CALLS: state.stacks[CALLS].replace(value=calls + 1)}
        next_state = ScheduledState(stacks, accumulated, inner, state.accumulate, rate)
        return trees.map_arrays(lambda path, _: updates[path], gradients), next_state

    return optax.GradientTransformationExtraArgs(init, update)
