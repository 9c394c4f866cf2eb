"""The precision stage of `prepare`: parameters take their dtypes, and the model its compute dtype."""

from collections.abc import Callable
from typing import Any, Protocol

from meshwright.arrays import dtype_name, is_floating
from meshwright.interfaces import Policy
from meshwright.modules import matrix_paths
from meshwright.preparation import Preparation
from meshwright_quant.precision import fused_linear


class Backend(Protocol):
    """How a framework computes in mixed precision."""

    def check(self, policy: Policy) -> None:
        """Refuse a dtype that the framework lacks."""

    def set_compute_dtype(self, model: Any, policy: Policy) -> dict[str, str]:
        """Make the model compute as the policy says. Returns, by path, what keeps its own dtype and why."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def apply_policy(preparation: Preparation) -> Callable[[], None]:
    """The transform: checks the policy, and returns the function that applies it."""
    policy = preparation.plan.precision.policy(has_bf16=preparation.has_bf16)
    mixed_precision = backend(preparation.backend.NAME)
    mixed_precision.check(policy)

    def apply() -> None:
        _cast_parameters(preparation, policy)
        unchanged = mixed_precision.set_compute_dtype(preparation.model, policy)
        for path, reason in unchanged.items():
            preparation.left_alone(path, reason)
        preparation.changed("", f"products in {policy.compute}")
        fused_linear.mark(preparation, policy)

    return apply


def _cast_parameters(preparation: Preparation, policy: Policy) -> None:
    model = preparation.model
    modules = preparation.backend
    matrices = matrix_paths(model)
    parameters = modules.parameters(model)
    for path in list(parameters):
        parameter = parameters.pop(path)  # Let go of each old value before the next is cast.
        if not is_floating(parameter.value):
            continue
        # A frozen matrix needs no master copy. Frozen norms and biases are small, and sensitive.
        dtype = policy.compute if path in matrices and not parameter.trainable else policy.params
        if dtype != dtype_name(parameter.value):
            modules.assign(model, path, modules.cast(parameter.value, dtype))
            preparation.changed(path, f"stored as {dtype}")
