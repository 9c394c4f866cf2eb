"""Pytrees: functions over trees of arrays, in any framework. A leaf's *path* is its keys, joined by dots.

A tree is made of mappings, lists, tuples, dataclasses, and whatever is registered with JAX as a pytree. A dataclass's
static fields are no part of it.

>>> flatten({"layers": [{"w": 1}, {"w": 2}]})
{'layers.0.w': 1, 'layers.1.w': 2}
"""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from meshwright.arrays import is_array
from meshwright.errors import UsageError, listing

__all__ = ["dynamic_fields", "flatten", "map_arrays", "map_with_path", "unflatten"]

_T = TypeVar("_T")
_IsLeaf = Callable[[Any], bool] | None


def map_with_path(function: Callable[[str, Any], Any], tree: Any, *, is_leaf: _IsLeaf = None) -> Any:
    """Map a function over the leaves of a tree, and return a tree of the results.

    Args:
        function: Called as `function(path, leaf)`.
        tree: The tree, which is not changed.
        is_leaf: Says which containers count as leaves, and are not entered.
    """

    def visit(path: str, node: Any) -> Any:
        def visit_child(key: Any, child: Any) -> Any:
            if key == "":  # An NNX variable's array has the variable's own path.
                return visit(path, child)
            return visit(f"{path}.{key}" if path else str(key), child)

        if is_leaf is not None and is_leaf(node):
            return function(path, node)
        mapped = _map_children(visit_child, node)
        return function(path, node) if mapped is NotImplemented else mapped

    return visit("", tree)


def map_arrays(function: Callable[[str, Any], Any], tree: Any, *, is_leaf: _IsLeaf = None) -> Any:
    """Map a function over the NumPy, torch and JAX arrays of a tree. Other leaves stay as they are.

    Args:
        function: Called as `function(path, array)`.
        tree: The tree, which is not changed.
        is_leaf: Says which containers count as leaves, and are not entered.
    """
    return map_with_path(lambda path, x: function(path, x) if is_array(x) else x, tree, is_leaf=is_leaf)


def flatten(tree: Any, *, is_leaf: _IsLeaf = None) -> dict[str, Any]:
    """Flatten a tree to a dictionary of its leaves, by their paths.

    Args:
        tree: The tree. Two leaves with one path raise a `UsageError`.
        is_leaf: Says which containers count as leaves, and are not entered.
    """
    leaves: dict[str, Any] = {}

    def collect(path: str, leaf: Any) -> Any:
        if path in leaves:
            raise UsageError(f"Two leaves of this tree have the path {path!r}. Rename one of their keys.")
        leaves[path] = leaf
        return leaf

    map_with_path(collect, tree, is_leaf=is_leaf)
    return leaves


def unflatten(like: _T, leaves: Mapping[str, Any], *, is_leaf: _IsLeaf = None) -> _T:
    """Build a tree from its leaves. This is the inverse of `flatten`.

    Args:
        like: A tree with the structure that is wanted.
        leaves: A value for each of its paths, and no others.
        is_leaf: Says which containers count as leaves, and are not entered.
    """
    paths = flatten(like, is_leaf=is_leaf).keys()
    if missing := [path for path in paths if path not in leaves]:
        raise UsageError(f"No value is given for {listing(missing)}. Give one for every leaf.")
    if extra := [path for path in leaves if path not in paths]:
        raise UsageError(f"The tree has no place for {listing(extra)}. Leave those out.")
    tree: _T = map_with_path(lambda path, _: leaves[path], like, is_leaf=is_leaf)
    return tree


def dynamic_fields(record: Any) -> list[str]:
    """The names of a dataclass's fields that are not static, which are its children in a tree.

    Args:
        record: A dataclass, or an instance of one.
    """
    return [field.name for field in fields(record) if not field.metadata.get("static")]


def _map_children(function: Callable[[Any, Any], Any], node: Any) -> Any:
    """A copy of a container with `function(key, child)` for each child. NotImplemented for a leaf."""
    if node is None or isinstance(node, str | int | float | type) or is_array(node):
        return NotImplemented
    if isinstance(node, list | tuple):
        keys = getattr(node, "_fields", range(len(node)))  # A named tuple's are its names.
        items = [function(key, item) for key, item in zip(keys, node, strict=True)]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if "jax" in sys.modules and not isinstance(node, dict):
        from meshwright.trees.jax import map_children

        if (mapped := map_children(function, node)) is not NotImplemented:
            return mapped
    if isinstance(node, Mapping):
        result = copy.copy(node) if isinstance(node, MutableMapping) and type(node) is not dict else {}
        for key, item in node.items():
            result[key] = function(key, item)
        return result
    if is_dataclass(node):
        record = copy.copy(node)
        for name in dynamic_fields(node):
            object.__setattr__(record, name, function(name, getattr(node, name)))
        return record
    return NotImplemented
