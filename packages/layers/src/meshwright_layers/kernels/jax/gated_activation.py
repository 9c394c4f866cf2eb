"""The gated activation's reference, computed again in the backward pass so that only its inputs are saved."""

from functools import partial
from typing import Any

import jax

from meshwright import ops


def gated_activation(gate: jax.Array, up: jax.Array, *, activation: str) -> Any:
    reference = partial(ops.gated_activation, activation=activation, implementation="reference")
    return jax.checkpoint(reference)(gate, up)
