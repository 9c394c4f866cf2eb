"""`fp8_autocast`: switches a prepared model's FP8 off, on, or to another recipe."""

import sys
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from meshwright import UsageError
from meshwright.interfaces import Precision
from meshwright.plan import choose
from meshwright_quant.fp8.options import FP8
from meshwright_quant.fp8.recipes import Recipe, autocast_state

# The keys of [precision] that may change after `prepare`.
_SWITCHABLE_KEYS = ("format", "power_of_two", "emulate")

#: `prepared.ever` is whether `prepare` has given any layer of this process FP8.
prepared = types.SimpleNamespace(ever=False)


@contextmanager
def fp8_autocast(recipe: str | None = None, *, enabled: bool = True, **options: Any) -> Iterator[None]:
    """Switch FP8 off, on, or to another recipe, in the layers that `prepare` gave FP8.

    Contexts nest. In JAX, what was compiled under one setting is traced again under another.

    Args:
        recipe: "fp8-delayed", "fp8-tensor", "fp8-row" or "mxfp8". By default it is that of the context around this
            one, or else the plan's.
        enabled: With False, the layers multiply in the fallback dtype.
        options: The recipe's `format`, `power_of_two` and `emulate`, as in a plan.

    Raises:
        UsageError: If it is enabled, and no model has been prepared with FP8.
    """
    if enabled and not prepared.ever:
        raise UsageError(
            'fp8_autocast has no layer to act on. First prepare a model with precision.name = "fp8-tensor".'
        )
    outer_enabled = autocast_state.enabled
    outer_recipe = autocast_state.recipe
    chosen = outer_recipe if recipe is None and not options else _named_recipe(recipe, options)
    with _in_jax_cache_keys((enabled, chosen)):
        autocast_state.enabled = enabled
        autocast_state.recipe = chosen
        try:
            yield
        finally:
            autocast_state.enabled = outer_enabled
            autocast_state.recipe = outer_recipe


def _in_jax_cache_keys(setting: tuple[bool, Recipe | None]) -> AbstractContextManager[Any]:
    if "jax" not in sys.modules:
        return nullcontext()
    from . import jax

    return jax.cache_context(setting)


def _named_recipe(name: str | None, options: dict[str, Any]) -> Recipe:
    if name is None or options.keys() - set(_SWITCHABLE_KEYS):
        raise UsageError(
            f"fp8_autocast takes a recipe's name with {', '.join(_SWITCHABLE_KEYS)}. Any other key belongs in the plan."
        )
    precision = choose("precisions", {"name": name, **options}, Precision, "precision")
    if not isinstance(precision, FP8):
        raise UsageError(f"{name} is no FP8 recipe. Use fp8-delayed, fp8-tensor, fp8-row or mxfp8, or enabled=False.")
    if name == "fp8-delayed" and options.keys() - {"emulate"}:
        raise UsageError("The scales of fp8-delayed follow the plan's format and power_of_two. Set them there.")
    return precision.recipe()
