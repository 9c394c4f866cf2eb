"""Records as JAX's pytrees, and the JAX arrays in their JSON."""

from typing import Any

import jax
import numpy as np

from meshwright.arrays import dtype_name
from meshwright.errors import UsageError
from meshwright.records import assemble, split
from meshwright.trees import dynamic_fields


def register(kind: type) -> None:
    names = dynamic_fields(kind)

    def flatten(record: Any) -> Any:
        children, statics = split(record)
        return [(jax.tree_util.GetAttrKey(name), child) for name, child in children.items()], statics

    def unflatten(statics: Any, children: Any) -> Any:
        return assemble(kind, dict(statics) | dict(zip(names, children, strict=True)))

    jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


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
