"""The norm's reference, which XLA fuses well. It is checkpointed, or the backward pass would save f32 copies."""

from functools import partial
from typing import Any

import jax

from meshwright import ops


def norm(x: jax.Array, weight: Any, bias: Any, **arguments: Any) -> Any:
    reference = partial(ops.norm, **arguments, implementation="reference")
    return jax.checkpoint(reference)(x, weight, bias)
