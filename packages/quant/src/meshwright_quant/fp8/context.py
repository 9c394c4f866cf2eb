"""`fp8_autocast`: switches a prepared model's FP8 off, on, or to another recipe."""

import sys
import threading
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from meshwright import UsageError
from meshwright.interfaces import Precision
from meshwright.plan import choose
from meshwright_quant.fake_quant import Scheme
from meshwright_quant.fp8.choices import FP8
from meshwright_quant.fp8.recipes import DelayedScaling, Recipe

_OF_A_PRODUCT = ("format", "power_of_two", "emulate")

prepared = types.SimpleNamespace(ever=False)


class _Current(threading.local):
    def __init__(self) -> None:
        self.enabled = True
        self.recipe = None


current: Any = _Current()


@contextmanager
def fp8_autocast(recipe: str | None = None, *, enabled: bool = True, **options: Any) -> Iterator[None]:
    """Inside, the layers that `prepare` gave FP8 take this recipe, or with `enabled=False` the fallback dtype.

    With no recipe, it is that of the context around this one, or else the plan's. The options are a plan's
    `format`, `power_of_two` and `emulate`. In JAX, what was compiled under one setting is traced again under another.
    """
    if enabled and not prepared.ever:
        raise UsageError(
            'fp8_autocast has no layer to act on. First prepare a model with precision.name = "fp8-tensor".'
        )
    chosen = current.recipe if recipe is None and not options else _recipe(recipe, options)
    with ExitStack() as stack:
        if "jax" in sys.modules:
            stack.enter_context(import_module("meshwright_quant.fp8.jax").setting((enabled, chosen)))
        stack.callback(vars(current).update, dict(vars(current)))
        current.enabled = enabled
        current.recipe = chosen
        yield


def _recipe(name: str | None, options: dict[str, Any]) -> Recipe:
    if name is None or options.keys() - set(_OF_A_PRODUCT):
        raise UsageError(
            f"fp8_autocast takes a recipe's name with {', '.join(_OF_A_PRODUCT)}. Any other key belongs in the plan."
        )
    if not isinstance(precision := choose("precisions", {"name": name, **options}, Precision, "precision"), FP8):
        raise UsageError(f"{name} is no FP8 recipe. Use fp8-delayed, fp8-tensor, fp8-row or mxfp8, or enabled=False.")
    if name == "fp8-delayed" and options.keys() - {"emulate"}:
        raise UsageError("The scales of fp8-delayed follow the plan's format and power_of_two. Set them there.")
    return precision.recipe()


def scheme_now(own: Scheme) -> Scheme | None:
    """What a layer that was given `own` multiplies by. None stands for its plain product."""
    if not isinstance(own, Recipe):
        return own
    if not current.enabled:
        return None
    chosen: Recipe | None = current.recipe
    if not isinstance(chosen, DelayedScaling):
        return own if chosen is None else chosen
    if not isinstance(own, DelayedScaling):
        raise UsageError('Delayed scaling needs state in the layers. Prepare with precision.name = "fp8-delayed".')
    return DelayedScaling(own.gradients, own.power_of_two, chosen.emulate)
