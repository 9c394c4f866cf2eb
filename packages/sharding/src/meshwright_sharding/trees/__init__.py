"""Shards and gathers whole trees of arrays: state dicts, parameter pytrees, NNX and optimizer states."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from meshwright import UsageError
from meshwright.arrays import Array, framework_of
from meshwright.runtime.run import active
from meshwright_sharding.logical_axes import LogicalAxes
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.partition_rules import AUTO, PartitionRules
from meshwright_sharding.specs import Spec

#: Gives the spec of an array, from its dotted path and its shape.
SpecChooser = Callable[[str, Sequence[int]], Spec]


class Backend(Protocol):
    """How a framework shards and gathers its arrays."""

    def shard(self, tree: Any, mesh: Mesh, choose_spec: SpecChooser) -> Any: ...
    def gather(self, tree: Any) -> Any: ...
    def constrain(self, x: Array, mesh: Mesh, spec: Spec) -> Array: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def shard(tree: Any, mesh: Mesh, rules: Any = None, *, axes: LogicalAxes | None = None) -> Any:
    """Shard each array of a tree over a mesh, as a DTensor or a global `jax.Array`.

    JAX stores only even shards: an axis that does not divide its dimension goes to another, or else is left out with
    a warning.

    Args:
        tree: A state dict or a pytree. Every process passes the same values, or abstract ones.
        mesh: The mesh, such as `run.mesh`.
        rules: `PartitionRules`, or their pairs. By default every spec is automatic.
        axes: The mesh axes of the logical axes that the rules name. By default, `LogicalAxes()`.

    Returns:
        A tree of the same structure.
    """
    if not isinstance(mesh, Mesh):
        raise UsageError(f"shard takes a Mesh, not {type(mesh).__name__}. In a run on several devices, pass run.mesh.")
    if rules is None:
        rules = [(".*", AUTO)]
    if not isinstance(rules, PartitionRules):
        rules = PartitionRules(rules)
    return _backend_for(tree).shard(tree, mesh, lambda path, shape: rules.spec(path, shape, mesh, axes))


def gather(tree: Any) -> Any:
    """All-gather each array of a tree in full, to the host of every process. All processes must call it.

    Args:
        tree: A state dict or a pytree, whose arrays may be sharded.
    """
    return _backend_for(tree).gather(tree)


def constrain(x: Array, mesh: Mesh, *spec: Any, axes: LogicalAxes | None = None, mode: str | None = None) -> Array:
    """Apply a sharding constraint: `x`, laid out over the mesh as the spec says.

    Args:
        x: A JAX array or a DTensor. A plain torch tensor is one process's own, and stays as it is.
        mesh: The mesh, such as `run.mesh`.
        spec: For each dimension a logical axis, a mesh axis or None. Axes that do not divide their dimension are left
            out.
        axes: The mesh axes of the logical ones. By default, `LogicalAxes()`.
        mode: "train" or "decode". By default it is "decode" if the "length" is 1.
    """
    return _backend_for(x).constrain(x, mesh, (axes or LogicalAxes()).fit(spec, x.shape, mesh.sizes, mode))


def _backend_for(tree: Any) -> Backend:
    """That of the tree's arrays, or else of the run, or else of the framework that is imported."""
    if framework := _framework_of_tree(tree):
        return backend(framework)
    if active.run:
        return backend(active.run.framework)
    return backend("jax" if "jax" in sys.modules else "torch")


def _framework_of_tree(tree: Any) -> str | None:
    if isinstance(tree, Mapping | list | tuple):
        children = tree.values() if isinstance(tree, Mapping) else tree
        return next(filter(None, map(_framework_of_tree, children)), None)
    if "torch" in sys.modules and isinstance(tree, sys.modules["torch"].nn.Module):
        raise UsageError(
            "This takes a torch module's state_dict(). To spread the module itself, use meshwright.prepare."
        )
    try:
        framework = framework_of(tree)
    except UsageError:
        return None
    return None if framework == "numpy" else framework
