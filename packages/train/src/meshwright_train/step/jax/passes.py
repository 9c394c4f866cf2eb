"""The two stages of a step in JAX. A `Step` traces both into one program, and `meshwright train` each into its own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshwright import Run
from meshwright.arrays import widen
from meshwright_train.step.batches import Accumulated, Sums, loss_pair, means


def accumulate(
    forward: Callable[[Any, Any], tuple[Sums, Any]],
    params: Any,
    observed: Any,
    gradients: Any,
    weight_of: Callable[[Sums], Any],
) -> tuple[Any, Any, Sums, Any]:
    """Gradient accumulation: add the gradient of a micro-batch's summed loss, times a weight.

    Args:
        forward: Gives the micro-batch's sums, and the state that it has changed, from `params` and `observed`.
        params: The trainable weights.
        observed: The maxima that the backward pass raises, such as FP8's.
        gradients: Those so far.
        weight_of: Gives the weight from the sums.

    Returns:
        The gradients, the maxima, the sums, and the changed state.
    """

    def summed_loss(params: Any, observed: Any) -> Any:
        sums, changed_state = forward(params, observed)
        return loss_pair(sums)[0], (sums, changed_state)

    loss, backward, (sums, changed_state) = jax.vjp(summed_loss, params, observed, has_aux=True)
    new_gradients, new_maxima = backward(jnp.asarray(weight_of(sums), loss.dtype))
    gradients = optax.tree.add(gradients, new_gradients)
    observed = jax.tree.map(jnp.maximum, observed, new_maxima)
    return gradients, observed, sums, changed_state


def apply(
    run: Run,
    accumulated: Accumulated,
    update: Callable[[Any, Any], Any],
    previous: Any,
    *,
    clip_norm: float | None,
    may_skip: bool,
) -> tuple[Any, dict[str, Any]]:
    """Unscale and clip the gradients, and update.

    Args:
        run: The devices over which the norm is taken.
        accumulated: What the micro-batches have left.
        update: Gives the new state from the gradients and the loss.
        previous: The state before.
        clip_norm: The largest norm, or None.
        may_skip: Whether the state stays as it was if the loss or a gradient is not finite. `skipped` then says so.

    Returns:
        The state, and the values to report.
    """
    values = means(accumulated.sums)
    gradients = optax.tree.scale(accumulated.factor, widened(accumulated.gradients))
    if clip_norm is not None or may_skip:
        gradients, values["grad_norm"] = run.clip_gradients(gradients, clip_norm or math.inf)
    state = update(gradients, values["loss"])
    if may_skip:
        is_finite = jnp.isfinite(values["loss"]) & jnp.isfinite(values["grad_norm"])
        state = jax.tree.map(partial(_select, is_finite), state, previous)
        values["skipped"] = ~is_finite
    return state, values


def widened(tree: Any) -> Any:
    """The tree with its floats in at least f32."""
    return jax.tree.map(widen, tree)


def _select(condition: Any, new: Any, previous: Any) -> Any:
    return new if new is previous else jnp.where(condition, new, previous)
