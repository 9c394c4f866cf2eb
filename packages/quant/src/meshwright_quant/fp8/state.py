"""Moves delayed scaling on by a step."""

from collections.abc import Callable
from typing import Any, Protocol

from meshwright.modules import Module, backend_of
from meshwright_quant.fp8.recipes import DelayedScaling, layers_with_delayed_scaling


class Backend(Protocol):
    """How a framework keeps the state of delayed scaling."""

    def update(self, recipe: DelayedScaling, layers: list[Any]) -> None:
        """Move on the state of layers that share a recipe."""

    def update_after_optimizer_steps(self, model: Any) -> None:
        """Have the model's optimizer do that, where the framework allows it."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def update_fp8_state(model: Module) -> None:
    """Update delayed scaling: take the next scales from each amax that any device has recorded since the last call.

    Call it in every process. It works under `nnx.jit`. In PyTorch, a step of the model's optimizer calls it.

    Args:
        model: A prepared model, which is changed in place. Without "fp8-delayed", nothing happens.
    """
    for recipe, layers in layers_with_delayed_scaling(model).items():
        backend(backend_of(model).NAME).update(recipe, layers)


def fp8_value_and_grad(function: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """`nnx.value_and_grad` for delayed scaling in JAX, which also records each amax in the model.

    A layer that the function calls several times records their sum: a bound, so nothing is clipped for it.

    Args:
        function: Takes the model as its first argument, and returns the loss.
        has_aux: Whether it returns a pair of the loss and anything else.

    Returns:
        A function of the same arguments, which returns the value and the parameters' gradients.
    """
    from . import jax

    return jax.value_and_grad(function, has_aux)
