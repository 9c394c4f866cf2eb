"""Shards and gathers whole trees of arrays: state dicts, parameter pytrees, NNX and optimizer states."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from meshwright import UsageError
from meshwright.arrays import Array, framework_of
from meshwright.runtime.run import active
from meshwright_sharding.logical_axes import LogicalAxes
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.partition_rules import AUTO, PartitionRules
from meshwright_sharding.specs import Spec

Chooser = Callable[[str, Sequence[int]], Spec]


def shard(tree: Any, mesh: Mesh, rules: Any = None, *, axes: LogicalAxes | None = None) -> Any:
    """The tree with each array spread over the mesh: as a DTensor, or a global `jax.Array`.

    Every process passes the same values, or abstract ones. `rules` are `PartitionRules` or their pairs,
    and by default every spec is automatic. JAX stores only even parts: an axis that does not divide its
    dimension goes to another, or else is left out with a warning.
    """
    if not isinstance(mesh, Mesh):
        raise UsageError(f"shard takes a Mesh, not {type(mesh).__name__}. In a run on several devices, pass run.mesh.")
    chosen = rules if isinstance(rules, PartitionRules) else PartitionRules([(".*", AUTO)] if rules is None else rules)
    return _half(tree).shard(tree, mesh, lambda path, shape: chosen.spec(path, shape, mesh, axes))


def gather(tree: Any) -> Any:
    """The tree with every array whole, on the host of every process. All must call it."""
    return _half(tree).gather(tree)


def constrain(x: Array, mesh: Mesh, *spec: Any, axes: LogicalAxes | None = None, mode: str | None = None) -> Array:
    """`x` laid out along a logical axis, a mesh axis or None for each dimension.

    The mode is "train" or "decode", and by default "decode" if the "length" is 1. Axes that do not
    divide their dimension are left out. A plain torch tensor is one process's own, and stays as it is.
    """
    return _half(x).constrain(x, mesh, (axes or LogicalAxes()).fit(spec, x.shape, mesh.sizes, mode))


def _half(tree: Any) -> Any:
    framework = (
        _framework(tree) or (active.run and active.run.framework) or ("jax" if "jax" in sys.modules else "torch")
    )
    return import_module(f"{__name__}.{framework}")


def _framework(tree: Any) -> str | None:
    if isinstance(tree, Mapping | list | tuple):
        return next(filter(None, map(_framework, tree.values() if isinstance(tree, Mapping) else tree)), None)
    if "torch" in sys.modules and isinstance(tree, sys.modules["torch"].nn.Module):
        raise UsageError(
            "This takes a torch module's state_dict(). To spread the module itself, use meshwright.prepare."
        )
    try:
        return {"torch": "torch", "jax": "jax"}.get(framework_of(tree))
    except UsageError:
        return None
