"""`scan` in JAX."""

from collections.abc import Sequence

import jax
from jax import Array

from meshwright.arrays.jax import match_varying_axes
from meshwright.kernels.scan import Step


def scan(step: Step, carry: Array, arrays: Sequence[Array], reverse: bool) -> tuple[Array, list[Array]]:
    (carry,) = match_varying_axes([carry], arrays)
    carry, results = jax.lax.scan(lambda carry, slices: step(carry, *slices), carry, list(arrays), reverse=reverse)
    return carry, list(results)
