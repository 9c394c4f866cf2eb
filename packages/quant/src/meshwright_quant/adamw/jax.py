"""8-bit AdamW as an optax transformation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from meshwright_quant.adamw import AdamW8bit, advance

# The moments' keys, which become their names in a checkpoint.
_FIRST = "first_codes"
_SECOND = "second_codes"


def adamw(options: AdamW8bit, lr: Any, decays: Any) -> Any:
    def init(params: Any) -> Any:
        first = optax.tree.zeros_like(params, jnp.int8)
        second = optax.tree.zeros_like(params, jnp.uint8)
        return optax.ScaleByAdamState(jnp.zeros((), jnp.int32), {_FIRST: first}, {_SECOND: second})

    def update(gradients: Any, state: Any, params: Any = None) -> Any:
        step = optax.safe_increment(state.count)
        beta1, beta2 = options.betas
        rates = (_rate(beta1, step), _rate(beta2, step))
        leaves, structure = jax.tree.flatten(gradients)
        directions = []
        firsts = []
        seconds = []
        for gradient, first, second in zip(leaves, jax.tree.leaves(state.mu), jax.tree.leaves(state.nu), strict=True):
            direction, (first, second) = advance(
                (first, second), gradient.astype(jnp.float32), step, rates, options.eps
            )
            directions.append(direction)
            firsts.append(first)
            seconds.append(second)
        mu = {_FIRST: jax.tree.unflatten(structure, firsts)}
        nu = {_SECOND: jax.tree.unflatten(structure, seconds)}
        return jax.tree.unflatten(structure, directions), optax.ScaleByAdamState(step, mu, nu)

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(options.weight_decay, decays),
        optax.scale_by_learning_rate(lr),
    )


def _rate(beta: float, step: jax.Array) -> Any:
    """(1 - β) / (1 - β^step). Subtracted in f32, 0.999 would lose three digits."""
    return jnp.minimum(1, (beta - 1) / jnp.expm1(step.astype(jnp.float32) * math.log(beta))) if beta else 1.0
