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
        first, second = (optax.tree.zeros_like(params, dtype) for dtype in (jnp.int8, jnp.uint8))
        return optax.ScaleByAdamState(jnp.zeros((), jnp.int32), {_FIRST: first}, {_SECOND: second})

    def update(gradients: Any, state: Any, params: Any = None) -> Any:
        step = optax.safe_increment(state.count)
        first, second = (_rate(beta, step) for beta in options.betas)
        leaves, structure = jax.tree.flatten(gradients)
        moments = zip(jax.tree.leaves(state.mu), jax.tree.leaves(state.nu), strict=True)
        results = [
            advance(own, gradient.astype(jnp.float32), step, (first, second), options.eps)
            for gradient, own in zip(leaves, moments, strict=True)
        ]
        mu, nu = (jax.tree.unflatten(structure, [own[i] for _, own in results]) for i in (0, 1))
        directions = jax.tree.unflatten(structure, [direction for direction, _ in results])
        return directions, optax.ScaleByAdamState(step, {_FIRST: mu}, {_SECOND: nu})

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(options.weight_decay, decays),
        optax.scale_by_learning_rate(lr),
    )


def _rate(beta: float, step: jax.Array) -> Any:
    """(1 - β) / (1 - β^step). Subtracted in f32, 0.999 would lose three digits."""
    return jnp.minimum(1, (beta - 1) / jnp.expm1(step.astype(jnp.float32) * math.log(beta))) if beta else 1.0
