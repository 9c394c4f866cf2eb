"""The short convolution's reference, which XLA fuses. It is computed again in the backward pass."""

from functools import partial
from typing import Any

import jax

from meshwright.kernels.convolution import convolve


def short_convolution(*arrays: Any, activation: str | None) -> Any:
    return jax.checkpoint(partial(convolve, activation=activation))(*arrays)
