"""Maps over the floating arrays of a tree, in any framework."""

import sys
from collections.abc import Callable
from typing import Any

from meshwright import QuantizedArray
from meshwright.arrays import Array, is_floating
from meshwright.trees import map_arrays, map_with_path


def map_floats(change: Callable[[str, Array], Array], tree: Any) -> Any:
    """A copy with `change(dotted path, array)` for each floating array, but not in quantized arrays or loss scales."""
    return map_arrays(lambda path, x: change(path, x) if is_floating(x) else x, tree, is_leaf=_keeps_its_floats)


def _keeps_its_floats(node: Any) -> bool:
    """Whether it is a quantized array, a stand-in for one, or a loss scale."""
    if is_jax_stand_in(node):
        return isinstance(node.array, QuantizedArray)
    return isinstance(node, QuantizedArray) or hasattr(node, "unscale")


def map_stand_ins(change: Callable[[str, Any], Any], tree: Any) -> Any:
    """A copy with `change(dotted path, stand-in)` for each of JAX's stand-ins, which are pytrees and no arrays."""
    return map_with_path(
        lambda path, node: change(path, node) if is_jax_stand_in(node) else node,
        tree,
        is_leaf=lambda node: is_jax_stand_in(node) or _keeps_its_floats(node),
    )


def is_jax_stand_in(x: Any) -> bool:
    pytree = sys.modules.get("meshwright_quant.implicit_arrays.jax.pytree")  # Without it, there can be none.
    return pytree is not None and isinstance(x, pytree.StandIn)


def floats_in(tree: Any) -> list[Array]:
    """The floating arrays of a tree, or the gradients of a torch module."""
    if is_torch_module(tree):
        return [parameter.grad for parameter in tree.parameters() if parameter.grad is not None]
    arrays: list[Array] = []

    def collect(path: str, x: Array) -> Array:
        arrays.append(x)
        return x

    map_floats(collect, tree)
    return arrays


def is_torch_module(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].nn.Module)
