"""What a layer saves on one CPU, where to copy an array into a scan's stack and out again takes its time."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from meshwright.arrays.jax import named_as_bits

_POLICY = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.save_any_names_but_these("cpu_norm", "cpu_gated_activation"),
    jax.checkpoint_policies.dots_saveable,
)


def recomputing_cheap_ops(layer: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a layer's function, so that the results of its norms and activations are not saved."""

    def saving_input(x: Array, *others: Any) -> Any:
        return layer(_saved(x), *others)

    return jax.checkpoint(saving_input, prevent_cse=False, policy=_POLICY)


@jax.custom_vjp
def _saved(x: Array) -> Array:
    return x


_saved.defvjp(lambda x: (named_as_bits(x, "layer_input"), None), lambda _, dx: (dx,))
