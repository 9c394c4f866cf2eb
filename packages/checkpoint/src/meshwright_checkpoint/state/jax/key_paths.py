"""Names the leaves of a pytree."""

from typing import Any

import jax


def dotted_path(keys: Any) -> str:
    """A key path as text. An NNX variable holds its array as `value`, which is no part of its path."""
    is_variable = len(keys) > 1 and keys[-1] == jax.tree_util.GetAttrKey("value")
    return jax.tree_util.keystr(keys[:-1] if is_variable else keys, simple=True, separator=".")
