"""The reference, computed again in the backward pass so that only its inputs are kept."""

from functools import partial
from typing import Any

import jax

from meshwright import ops


def gated_activation(gate: jax.Array, up: jax.Array, *, activation: str) -> Any:
    return jax.checkpoint(partial(ops.gated_activation, activation=activation, implementation="reference"))(gate, up)
