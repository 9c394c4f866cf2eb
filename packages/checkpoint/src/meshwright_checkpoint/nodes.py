"""Nodes: the JSON that describes each part of a state in a manifest. Any object in one has one key, its tag."""

import re
from typing import Any

Node = Any

_MAX_DEPTH = 64
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "@": "%40"})
# By tag, the pattern of a leaf's text, and the types of a record's fields.
_LEAF_PATTERNS = {"array": r"numpy|scalar|bytes|torch|jax|weak|key:\w+", "float": "nan|-?inf", "path": "(?s).*"}
_RECORD_FIELDS: dict[str, dict[str, Any]] = {
    "model": {"framework": str, "base": dict | None, "extra": object},
    "optimizer": {"framework": str, "kind": str, "slots": dict, "extra": object},
}


def child_path(path: str, key: Any) -> str:
    """The path of the node under `key`. A node's path is also the name of its tensor.

    >>> child_path("", "model"), child_path("losses", "train/loss")
    ('model', 'losses/train%2Floss')
    """
    name = str(key).translate(_ESCAPES) or "%"
    return f"{path}/{name}" if path else name


def untag(node: Node) -> tuple[str, Any]:
    """A node's tag and content. Lists and plain values, which have no tag, get "list" and "value"."""
    if isinstance(node, dict):
        ((tag, content),) = node.items()
        return tag, content
    tag = "list" if isinstance(node, list) else "value"
    return tag, node


def check_node(node: Node, depth: int = 0) -> None:
    """Raise ValueError unless the node and all below it are well formed."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"its state is nested more than {_MAX_DEPTH} deep")
    tag, content = untag(node)
    if not _is_well_formed(node, tag, content):
        raise ValueError(f"its state has a malformed {tag!a}")
    for child in _children(tag, content):
        check_node(child, depth + 1)


def _is_well_formed(node: Node, tag: str, content: Any) -> bool:
    if tag in _LEAF_PATTERNS:
        return isinstance(content, str) and re.fullmatch(_LEAF_PATTERNS[tag], content) is not None
    if tag in ("list", "tuple"):
        return isinstance(content, list)
    if tag == "set":
        return isinstance(content, list) and all(map(_is_key, content))
    if tag == "dict":
        return isinstance(content, dict)
    if tag == "items":
        return isinstance(content, list) and all(map(_is_pair, content)) and all(_is_key(key) for key, _ in content)
    if tag in _RECORD_FIELDS:
        return isinstance(content, dict) and _has_fields(content, _RECORD_FIELDS[tag])
    return tag in ("object", "process") or not isinstance(node, dict)


def _children(tag: str, content: Any) -> list[Node]:
    if tag in ("list", "tuple", "set"):
        return list(content)
    if tag == "dict":
        return list(content.values())
    if tag == "items":
        return [value for _, value in content]
    if tag in _RECORD_FIELDS:
        return [content["extra"]]
    return [content] if tag == "object" else []


def _has_fields(record: dict[str, Any], types: dict[str, Any]) -> bool:
    return all(name in record and isinstance(record[name], field_type) for name, field_type in types.items())


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2


def _is_key(node: Node) -> bool:
    tag, content = untag(node)
    if tag == "tuple":
        return isinstance(content, list) and all(map(_is_key, content))
    return not isinstance(node, list | dict)
