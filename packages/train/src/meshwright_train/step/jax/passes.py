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
from meshwright.runtime.run import clip_factor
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
        gradients: Those so far, or None.
        weight_of: Gives the weight from the sums.

    Returns:
        The gradients, the maxima, the sums, and the changed state.
    """

    def summed_loss(params: Any, observed: Any) -> Any:
        sums, changed_state = forward(params, observed)
        return loss_pair(sums)[0], (sums, changed_state)

    loss, backward, (sums, changed_state) = jax.vjp(summed_loss, params, observed, has_aux=True)
    new_gradients, new_maxima = backward(jnp.asarray(weight_of(sums), loss.dtype))
    gradients = new_gradients if gradients is None else optax.tree.add(gradients, new_gradients)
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
    skips_by_branch: bool = False,
) -> tuple[Any, dict[str, Any]]:
    """Unscale and clip the gradients, and update.

    Args:
        run: The devices over which the norm is taken.
        accumulated: What the micro-batches have left.
        update: Gives the new state from the gradients and the loss.
        previous: The state before.
        clip_norm: The largest norm, or None.
        may_skip: Whether the state stays as it was if the loss or a gradient is not finite. `skipped` then says so.
        skips_by_branch: Skip with a conditional, which needs a pure `update`. Otherwise each array is selected, for
            which XLA on a CPU copies the optimizer's state. On a GPU, a conditional would make the host wait.

    Returns:
        The state, and the values to report.
    """
    values = means(accumulated.sums)

    def unscaled_gradients() -> Any:
        return optax.tree.scale(accumulated.factor, widened(accumulated.gradients))

    gradients = unscaled_gradients()
    if clip_norm is not None or may_skip:
        gradients, values["grad_norm"] = run.clip_gradients(gradients, clip_norm or math.inf)
    if not may_skip:
        return update(gradients, values["loss"]), values
    is_finite = jnp.isfinite(values["loss"]) & jnp.isfinite(values["grad_norm"])
    values["skipped"] = ~is_finite
    if not skips_by_branch:
        return jax.tree.map(partial(_select, is_finite), update(gradients, values["loss"]), previous), values

    def clip_and_update() -> Any:
        """It scales the gradients itself, since what enters a branch must be written to memory."""
        factor = clip_factor(values["grad_norm"], clip_norm or math.inf)
        return update(optax.tree.scale(factor, unscaled_gradients()), values["loss"])

    return jax.lax.cond(is_finite, clip_and_update, lambda: previous), values


def widened(tree: Any) -> Any:
    """The tree with its floats in at least f32."""
    return jax.tree.map(widen, tree)


def _select(condition: Any, new: Any, previous: Any) -> Any:
    return new if new is previous else jnp.where(condition, new, previous)
