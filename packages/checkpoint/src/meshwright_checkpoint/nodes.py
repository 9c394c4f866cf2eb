"""A node is JSON that describes one part of a state. Any object in it has one key, its tag."""

import re
from typing import Any

Node = Any

_DEEPEST = 64
_ESCAPES = str.maketrans({"%": "%25", "/": "%2F", "@": "%40"})
_LEAVES = {"array": r"numpy|scalar|bytes|torch|jax|weak|key:\w+", "float": "nan|-?inf", "path": "(?s).*"}
_RECORDS: dict[str, dict[str, Any]] = {
    "model": {"framework": str, "base": dict | None, "extra": object},
    "optimizer": {"framework": str, "kind": str, "slots": dict, "extra": object},
}


def child(path: str, key: Any) -> str:
    """A node's path is also the name of its tensor."""
    return f"{path}/" * bool(path) + (str(key).translate(_ESCAPES) or "%")


def untag(node: Node) -> tuple[str, Any]:
    if isinstance(node, dict):
        ((tag, content),) = node.items()
        return tag, content
    return "list" if isinstance(node, list) else "value", node


def check_node(node: Node, depth: int = 0) -> None:
    """Raise ValueError unless it is well formed."""
    if depth > _DEEPEST:
        raise ValueError(f"its state is nested more than {_DEEPEST} deep")
    tag, content = untag(node)
    inner: Any = ()
    if tag in _LEAVES:
        is_valid = isinstance(content, str) and re.fullmatch(_LEAVES[tag], content) is not None
    elif tag in ("list", "tuple", "set"):
        is_valid = isinstance(content, list)
        inner = content
    elif tag == "dict":
        is_valid = isinstance(content, dict)
        inner = is_valid and content.values()
    elif tag == "items":
        is_valid = isinstance(content, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in content)
        is_valid = is_valid and all(_is_key(key) for key, _ in content)
        inner = is_valid and [value for _, value in content]
    elif tag in _RECORDS:
        fields = _RECORDS[tag].items()
        is_valid = isinstance(content, dict) and all(k in content and isinstance(content[k], t) for k, t in fields)
        inner = is_valid and [content["extra"]]
    else:
        is_valid = tag in ("object", "process") or not isinstance(node, dict)
        inner = [content] * (tag == "object")
    if not is_valid or (tag == "set" and not all(map(_is_key, content))):
        raise ValueError(f"its state has a malformed {tag!a}")
    for item in inner:
        check_node(item, depth + 1)


def _is_key(node: Node) -> bool:
    tag, content = untag(node)
    if tag == "tuple":
        return isinstance(content, list) and all(map(_is_key, content))
    return not isinstance(node, list | dict)
