"""XLA fuses the reference well. Left to itself, though, it keeps f32 copies for the backward pass."""

from functools import partial
from typing import Any

import jax

from meshwright import ops


def norm(x: jax.Array, weight: Any, bias: Any, **arguments: Any) -> Any:
    return jax.checkpoint(partial(ops.norm, **arguments, implementation="reference"))(x, weight, bias)
