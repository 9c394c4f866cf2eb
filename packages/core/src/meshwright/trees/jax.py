"""The containers that are registered with JAX."""

import sys
from collections.abc import Callable
from typing import Any

import jax


def map_children(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """One level of a pytree. NotImplemented for a leaf. An NNX variable's array has the variable's own path."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda item: item is not tree)
    if pairs and jax.tree_util.treedef_is_leaf(structure):
        return NotImplemented
    is_variable = "flax.nnx" in sys.modules and isinstance(tree, sys.modules["flax.nnx"].Variable)
    items = [function("" if is_variable else jax.tree_util.keystr(key, simple=True), item) for key, item in pairs]
    return jax.tree.unflatten(structure, items)
