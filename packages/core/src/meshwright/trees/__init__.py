"""Functions over trees of arrays, in any framework. A leaf's *path* is its keys, joined by dots.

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
    """A copy of the tree with `function(path, leaf)` for each leaf. `is_leaf` keeps it out of some containers."""

    def visit(path: str, node: Any) -> Any:
        def inside(key: Any, item: Any) -> Any:
            return visit(f"{path}.{key}" if path and key != "" else path or str(key), item)

        mapped = NotImplemented if is_leaf is not None and is_leaf(node) else _map_children(inside, node)
        return function(path, node) if mapped is NotImplemented else mapped

    return visit("", tree)


def map_arrays(function: Callable[[str, Any], Any], tree: Any, *, is_leaf: _IsLeaf = None) -> Any:
    """`map_with_path` for the NumPy, torch and JAX arrays. Other leaves stay as they are."""
    return map_with_path(lambda path, x: function(path, x) if is_array(x) else x, tree, is_leaf=is_leaf)


def flatten(tree: Any, *, is_leaf: _IsLeaf = None) -> dict[str, Any]:
    """The leaves by their paths."""
    leaves: dict[str, Any] = {}

    def note(path: str, leaf: Any) -> Any:
        if path in leaves:
            raise UsageError(f"Two leaves of this tree have the path {path!r}. Rename one of their keys.")
        leaves[path] = leaf
        return leaf

    map_with_path(note, tree, is_leaf=is_leaf)
    return leaves


def unflatten(like: _T, leaves: Mapping[str, Any], *, is_leaf: _IsLeaf = None) -> _T:
    """The tree of that shape with these leaves, which must have exactly its paths."""
    paths = flatten(like, is_leaf=is_leaf).keys()
    if missing := [path for path in paths if path not in leaves]:
        raise UsageError(f"No value is given for {listing(missing)}. Give one for every leaf.")
    if extra := [path for path in leaves if path not in paths]:
        raise UsageError(f"The tree has no place for {listing(extra)}. Leave those out.")
    tree: _T = map_with_path(lambda path, _: leaves[path], like, is_leaf=is_leaf)
    return tree


def dynamic_fields(record: Any) -> list[str]:
    return [field.name for field in fields(record) if not field.metadata.get("static")]


def _map_children(change: Callable[[Any, Any], Any], node: Any) -> Any:
    """NotImplemented for a leaf."""
    if node is None or isinstance(node, str | int | float | type) or is_array(node):
        return NotImplemented
    if isinstance(node, list | tuple):
        items = [change(key, item) for key, item in zip(getattr(node, "_fields", range(len(node))), node, strict=True)]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if "jax" in sys.modules and not isinstance(node, dict):
        from meshwright.trees.jax import map_children

        if (mapped := map_children(change, node)) is not NotImplemented:
            return mapped
    if isinstance(node, Mapping):
        result = copy.copy(node) if isinstance(node, MutableMapping) and type(node) is not dict else {}
        for key, item in node.items():
            result[key] = change(key, item)
        return result
    if is_dataclass(node):
        record = copy.copy(node)
        for name in dynamic_fields(node):
            object.__setattr__(record, name, change(name, getattr(node, name)))
        return record
    return NotImplemented
