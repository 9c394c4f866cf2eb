"""Records as JAX's pytrees."""

from typing import Any

import jax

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
