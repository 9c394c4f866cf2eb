"""The two halves of a step in JAX. A `Step` traces both into one program, and the command each into its own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshwright.arrays import widen
from meshwright_train.step.batches import Accumulated, Sums, loss_in, mean


def accumulate(
    measure: Callable[[Any, Any], tuple[Sums, Any]],
    params: Any,
    observed: Any,
    gradients: Any,
    weight_of: Callable[[Sums], Any],
) -> tuple[Any, Any, Sums, Any]:
    """Add the gradient of a micro-batch's summed loss, times a weight.

    Args:
        measure: gives the micro-batch's sums, and the state that it has changed, from `params` and `observed`.
        params: the weights that train.
        observed: the maxima that the backward pass raises, such as FP8's.
        gradients: those so far.
        weight_of: gives the weight from the sums.

    Returns:
        The gradients, the maxima, the sums, and the changed state.
    """

    def summed_loss(params: Any, observed: Any) -> Any:
        sums, changed = measure(params, observed)
        return loss_in(sums)[0], (sums, changed)

    loss, pull_back, (sums, changed) = jax.vjp(summed_loss, params, observed, has_aux=True)
    added, seen = pull_back(jnp.asarray(weight_of(sums), loss.dtype))
    return optax.tree.add(gradients, added), jax.tree.map(jnp.maximum, observed, seen), sums, changed


def apply(
    run: Any,
    accumulated: Accumulated,
    update: Callable[[Any, Any], Any],
    former: Any,
    *,
    clip_norm: float | None,
    may_skip: bool,
) -> tuple[Any, dict[str, Any]]:
    """Unscale, clip and update.

    Args:
        run: the devices over which the norm is taken.
        accumulated: what the micro-batches have left.
        update: gives the new state from the gradients and the loss.
        former: the state before.
        clip_norm: the largest norm, or None.
        may_skip: whether the state stays as it was if the loss or a gradient is not finite. `skipped` then says so.

    Returns:
        The state, and the values to report.
    """
    values = {name: mean(pair) for name, pair in accumulated.sums.items()}
    gradients = optax.tree.scale(accumulated.factor, widened(accumulated.gradients))
    if clip_norm is not None or may_skip:
        gradients, values["grad_norm"] = run.clip_gradients(gradients, clip_norm or math.inf)
    state = update(gradients, values["loss"])
    if not may_skip:
        return state, values
    is_finite = jnp.isfinite(values["loss"]) & jnp.isfinite(values["grad_norm"])
    return jax.tree.map(partial(_where, is_finite), state, former), values | {"skipped": ~is_finite}


def widened(tree: Any) -> Any:
    return jax.tree.map(widen, tree)


def _where(condition: Any, new: Any, former: Any) -> Any:
    return new if new is former else jnp.where(condition, new, former)
