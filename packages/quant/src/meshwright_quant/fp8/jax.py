"""The state of delayed scaling in Flax NNX. An amax leaves the backward pass as the gradient of its variable."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright.modules.jax import Observed
from meshwright_quant.fake_quant import AMAX, HISTORY, SCALE
from meshwright_quant.fp8.recipes import DelayedScaling

#: Makes `fp8_autocast` a part of the keys of JAX's caches.
setting: Any = jax.make_user_context()


def follow_optimizers(model: nnx.Module) -> None:
    """A step in JAX is the user's own function, and calls `update_fp8_state` itself."""


def value_and_grad(function: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    both = nnx.value_and_grad(function, argnums=nnx.DiffState(0, nnx.Any(nnx.Param, Observed)), has_aux=has_aux)

    @wraps(function)
    def wrapped(model: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        value, found = both(model, *args, **kwargs)
        parts: Any = nnx.split_state(found, Observed, ...)
        nnx.update(model, jax.tree.map(jnp.maximum, nnx.state(model, Observed), parts[0]))
        return value, parts[1]

    return wrapped


def update(recipe: DelayedScaling, layers: list[nnx.Module]) -> None:
    variables = [[getattr(layer, name) for name in (SCALE, HISTORY, AMAX)] for layer in layers]
    values = _updated(recipe, [[variable.get_value() for variable in own] for own in variables])
    for own, new in zip(variables, values, strict=True):
        for variable, value in zip(own, new, strict=True):
            variable.set_value(value)


@partial(jax.jit, static_argnums=0)
def _updated(recipe: DelayedScaling, states: list[list[jax.Array]]) -> Any:
    return [(*recipe.updated(scale, history, amax), jnp.zeros_like(amax)) for scale, history, amax in states]
