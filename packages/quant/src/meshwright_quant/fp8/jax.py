"""The state of delayed scaling in Flax NNX. An amax leaves the backward pass as the gradient of its variable."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright.modules.jax import Observed
from meshwright_quant.fake_quant import AMAX, HISTORY, SCALE
from meshwright_quant.fp8.recipes import DelayedScaling

#: Makes `fp8_autocast` a part of the keys of JAX's caches.
cache_context: Callable[[Any], AbstractContextManager[Any]] = jax.make_user_context()


def update_after_optimizer_steps(model: nnx.Module) -> None:
    """A step in JAX is the user's own function, and calls `update_fp8_state` itself."""


def value_and_grad(function: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    variables = nnx.DiffState(0, nnx.Any(nnx.Param, Observed))
    differentiated = nnx.value_and_grad(function, argnums=variables, has_aux=has_aux)

    @wraps(function)
    def wrapped(model: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        value, gradients = differentiated(model, *args, **kwargs)
        split: Any = nnx.split_state(gradients, Observed, ...)
        amaxes, gradients = split
        nnx.update(model, jax.tree.map(jnp.maximum, nnx.state(model, Observed), amaxes))
        return value, gradients

    return wrapped


def update(recipe: DelayedScaling, layers: list[nnx.Module]) -> None:
    names = (SCALE, HISTORY, AMAX)
    states = [[getattr(layer, name).get_value() for name in names] for layer in layers]
    for layer, next_state in zip(layers, _next_states(recipe, states), strict=True):
        for name, value in zip(names, next_state, strict=True):
            getattr(layer, name).set_value(value)


@partial(jax.jit, static_argnums=0)
def _next_states(recipe: DelayedScaling, states: list[list[jax.Array]]) -> Any:
    return [recipe.next_state(scale, history, amax) for scale, history, amax in states]
