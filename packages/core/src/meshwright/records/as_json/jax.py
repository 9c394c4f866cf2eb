"""JAX's arrays and PRNG keys, on their way to and from JSON."""

from typing import Any

import jax
import numpy as np

from meshwright.arrays import dtype_name
from meshwright.errors import UsageError


def to_numpy(x: Any) -> tuple[Any, str | None]:
    """An array's values, and for PRNG keys the name of their implementation."""
    if not dtype_name(x).startswith("key<"):
        return np.asarray(x), None
    return np.asarray(jax.random.key_data(x)), str(jax.random.key_impl(x))


def from_numpy(value: Any, key_impl: str | None) -> Any:
    array = jax.numpy.asarray(value)
    if array.dtype != value.dtype:
        raise UsageError(
            f"This JSON has {value.dtype} values, which JAX keeps only in its 64-bit mode. Switch that on."
        )
    return array if key_impl is None else jax.random.wrap_key_data(array, impl=key_impl)
