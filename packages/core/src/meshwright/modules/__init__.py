"""Inspects and edits a `torch.nn.Module` or a `flax.nnx.Module` in the same terms.

A *path* is a dotted address in the live model. A *name* is what plans, seeds and adapter files call the same thing.
They differ where a layer is wrapped, and in a model that has a `state_map()` method: the path of a stack of layers
has one name for each layer.
"""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias, cast

from meshwright.arrays import Array
from meshwright.errors import UsageError
from meshwright.linear import LayerAxes, LinearLayer, LinearLayout
from meshwright.modules.keys import Key
from meshwright.state_map import Index, Piece, StateMap

__all__ = [
    "BASE",
    "LABELS",
    "LAYOUT",
    "SCORE",
    "Backend",
    "Base",
    "LinearSite",
    "Module",
    "Parameter",
    "backend",
    "backend_of",
    "blocks",
    "declared_axes",
    "declared_state_map",
    "join",
    "layout_of",
    "linear_sites",
    "main_blocks",
    "matrix_paths",
    "named_state",
    "output_head",
    "submodule",
    "walk",
]

#: A `torch.nn.Module` or a `flax.nnx.Module`. They have no common type, so this is `Any`.
Module: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class Parameter:
    """A model's parameter, in either framework.

    Attributes:
        value: Its array, detached from autograd. It may be abstract, or sharded.
        trainable: Whether it trains.
        identity: Equal for the paths of tied parameters.
    """

    value: Array
    trainable: bool
    identity: int


@dataclass(frozen=True)
class Base:
    """The base model: the frozen parameters under an adapter, which checkpoints record and do not copy.

    Attributes:
        paths: Those parameters' paths.
        name: The model's name or folder.
        revision: Its revision on the Hub.
        fingerprint: What identifies its weights. With None, a checkpoint computes it from their values.
    """

    paths: frozenset[str]
    name: str | None = None
    revision: str | None = None
    fingerprint: str | None = None


#: The base model of a model that has an adapter.
BASE = Key[Base]("base")
#: The layout of a linear layer that was changed in place, and kept its class.
LAYOUT = Key[LinearLayout]("layout")
#: The names of the scores of a *scorer*: a reward model or classifier. A language model has no such key.
LABELS = Key[tuple[str, ...]]("labels")
#: The path and name of a scorer's head, a linear layer that is never quantized or adapted.
SCORE = "score"


class Backend(Protocol):
    """Protocol of what differs between the frameworks' modules and devices. `backend` returns an implementation."""

    #: "torch" or "jax".
    NAME: str
    #: The framework's classes for lists of modules.
    CONTAINERS: tuple[type, ...]

    def children(self, module: Module) -> dict[str, Module]:
        """A module's direct children, by name. A shared one is under each of its names.

        Args:
            module: The parent.
        """

    def parameters(self, module: Module) -> dict[str, Parameter]:
        """All parameters of a module, frozen ones too, by path. A tied one is under each of its paths.

        Args:
            module: A model, or a part of one.
        """

    def can_call(self, module: Module) -> bool:
        """Whether a module has a forward pass, as a mere container does not.

        Args:
            module: Any module.
        """

    def set_child(self, module: Module, name: str, child: Module) -> None:
        """Replace a module's child. In PyTorch the new one takes over the old one's training mode.

        Args:
            module: The parent.
            name: The child's name, or its index in a list.
            child: The new child.
        """

    def assign(self, module: Module, path: str, value: Array) -> None:
        """Give a parameter or buffer a new value in place, so that ties hold.

        Args:
            module: The model.
            path: The parameter's path.
            value: An array, which may be abstract or have another dtype.
        """

    def fill(self, module: Module, path: str, read: Callable[[Index], Array], device: Any) -> None:
        """Load a parameter's values, in the dtype that it has. Only this process's shards are read.

        Args:
            module: The model.
            path: The parameter's path. It may be abstract so far.
            read: Returns a box of the full tensor, as a NumPy array.
            device: Where the parameter goes, unless its sharding says.
        """

    def set_trainable(self, module: Module, paths: set[str]) -> None:
        """Train some parameters, and freeze all others.

        Args:
            module: The model.
            paths: Those of the parameters that train.
        """

    def stock_layout(self, module: Module) -> LinearLayout | None:
        """The layout of one of the framework's own linear layers. None for any other module.

        Args:
            module: Any module.
        """

    def abstract(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Make an abstract array, which has no values: a meta tensor, or a `jax.ShapeDtypeStruct`.

        Args:
            shape: Its shape.
            dtype: The name of its dtype.
        """

    def is_abstract(self, value: Array) -> bool:
        """Whether an array has only a shape and a dtype, and no values.

        Args:
            value: An array.
        """

    def spec_of(self, value: Array) -> tuple[tuple[str, ...], ...]:
        """An array's partition spec: for each dimension, the mesh axes that shard it.

        Args:
            value: An array, sharded or not.
        """

    def cast(self, value: Array, dtype: str) -> Array:
        """Cast an array to another dtype.

        Args:
            value: An array, which may be abstract.
            dtype: The dtype's name.
        """

    def from_numpy(self, value: Array, device: Any) -> Array:
        """Put a NumPy array on a device.

        Args:
            value: A NumPy array, which may be in bf16 or FP8.
            device: The framework's device.
        """

    def to_numpy(self, value: Array, at: tuple[int, ...] = ()) -> Array:
        """Convert an array to NumPy. One that is sharded is all-gathered, so every process must call this.

        Args:
            value: An array.
            at: Indices along its leading axes, to convert only `value[at]`.
        """

    def find_device(self, name: str) -> Any:
        """The framework's device of that name, or a `UsageError` that lists those that there are.

        Args:
            name: As in the plan's `device`: "auto", "cpu", "cuda:1" and so on.
        """

    def local_devices(self) -> list[Any]:
        """The devices of the best kind that this process sees."""

    def name_of(self, device: Any) -> str:
        """A device's model name, for people.

        Args:
            device: The framework's device.
        """

    def free_bytes(self, device: Any) -> int:
        """The memory that this process could still allocate on a device. One that cannot say shares the host's.

        Args:
            device: The framework's device.
        """

    def device_of(self, value: Array) -> Any:
        """The device that an array is on. In JAX it is None for one that is traced or on a mesh.

        Args:
            value: An array.
        """

    def kind_of(self, device: Any) -> str:
        """A device's kind, such as "cpu", "cuda" or "tpu".

        Args:
            device: The framework's device.
        """

    def has_bf16(self, device: Any) -> bool:
        """Whether a device has native bf16 matmuls.

        Args:
            device: The framework's device.
        """

    def move(self, module: Module, device: Any) -> None:
        """Move a model to a device, in place. Abstract arrays stay abstract, and sharded ones where they are.

        Args:
            module: The model.
            device: The framework's device.
        """


def backend(framework: str) -> Backend:
    """The `Backend` of a framework, which is imported now if it was not yet.

    Args:
        framework: "torch" or "jax".
    """
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def backend_of(model: Module) -> Backend:
    """The `Backend` of a model's framework.

    Args:
        model: A torch or NNX module. Anything else raises a `UsageError`.
    """
    for framework, library in (("torch", "torch.nn"), ("jax", "flax.nnx")):
        if library in sys.modules and isinstance(model, sys.modules[library].Module):
            return backend(framework)
    raise UsageError(f"Expected a torch.nn.Module or a flax.nnx.Module, not {type(model).__name__}.")


def join(*parts: str) -> str:
    """Join parts into a dotted path.

    Args:
        *parts: Names or paths. Empty ones, such as the model's own path, are left out.

    >>> join("", "layers.0", "weight")
    'layers.0.weight'
    """
    return ".".join(part for part in parts if part)


def submodule(model: Module, path: str) -> Module:
    """The module at a path.

    Args:
        model: A torch or NNX module.
        path: A dotted path in it. The empty one is the model itself.
    """
    children = backend_of(model).children
    if not path:
        return model
    for name in path.split("."):
        model = children(model)[name]
    return model


def walk(module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """Iterate over a module and all its submodules, with their paths, parents first.

    Args:
        module: A torch or NNX module.
        path: That module's own path, with which all others begin.
    """
    yield path, module
    for name, child in backend_of(module).children(module).items():
        yield from walk(child, join(path, name))


def blocks(module: Module, path: str = "") -> Iterator[str]:
    """The paths of a model's blocks, such as its transformer layers.

    Those are the members of the outermost lists of modules that have weights and can be called.

    Args:
        module: A torch or NNX module.
        path: That module's own path, with which all others begin.
    """
    backend = backend_of(module)
    for name, child in backend.children(module).items():
        is_member = isinstance(module, backend.CONTAINERS) and backend.can_call(child)
        if is_member and backend.parameters(child):
            yield join(path, name)
        else:
            yield from blocks(child, join(path, name))


def main_blocks(model: Module) -> list[str]:
    """The paths of the blocks in the list that has the most weights, which are a language model's layers.

    Args:
        model: A torch or NNX module.
    """
    backend = backend_of(model)

    def size(container: str) -> int:
        parameters = backend.parameters(submodule(model, container))
        return sum(math.prod(parameter.value.shape) for parameter in parameters.values())

    paths = list(blocks(model))
    containers = dict.fromkeys(path.rpartition(".")[0] for path in paths)
    largest = max(containers, key=size, default=None)
    return [path for path in paths if path.rpartition(".")[0] == largest]


def layout_of(module: Module) -> LinearLayout | None:
    """The layout of a linear layer, ours or the framework's own. None for any other module.

    Args:
        module: A torch or NNX module.
    """
    if (recorded := LAYOUT.own(module)) is not None:
        return recorded
    if isinstance(module, LinearLayer):
        return module.linear_layout()
    return backend_of(module).stock_layout(module)


@dataclass(frozen=True, eq=False)
class LinearSite:
    """A linear layer, and where it is in a model.

    Attributes:
        path: Its path in the live model.
        names: What checkpoints and plans call it. A stack has a name for each layer.
        module: The layer.
        layout: Its layout.
    """

    path: str
    names: tuple[str, ...]
    module: Module
    layout: LinearLayout

    def path_of(self, role: str) -> str:
        """The path of one of its parameters in the model.

        Args:
            role: A key of the layout's `parameters`, such as "weight".
        """
        return join(self.path, self.layout.parameters[role].path)

    def parameter_paths(self) -> list[str]:
        """The paths of all its parameters in the model."""
        return list(map(self.path_of, self.layout.parameters))


def linear_sites(model: Module) -> list[LinearSite]:
    """List a model's linear layers. A wrapper counts once, together with the layer that it wraps.

    Args:
        model: A torch or NNX module.
    """
    declared = declared_state_map(model)
    children = backend_of(model).children

    def visit(path: str, module: Module) -> Iterator[LinearSite]:
        if (layout := layout_of(module)) is None:
            for name, child in children(module).items():
                yield from visit(join(path, name), child)
        else:
            pieces = declared.by_live.get(join(path, "weight"))
            names = [piece.name.removesuffix(".weight") for piece in pieces] if pieces else [path]
            yield LinearSite(path, tuple(names), module, layout)

    return list(visit("", model))


def named_state(model: Module, *, buffers: bool = False) -> StateMap:
    """Map the name of every parameter, those that `prepare` added too, to its path.

    Args:
        model: A torch or NNX module.
        buffers: Also map the `state` of linear layers.
    """
    declared = declared_state_map(model)
    paths = list(backend_of(model).parameters(model))
    linear_pieces: dict[str, list[Piece]] = {}
    for site in linear_sites(model):
        by_role = {role: parameter.path for role, parameter in site.layout.parameters.items()}
        if buffers:
            state = dict(site.layout.state)
            by_role |= state
            paths += [join(site.path, inner) for inner in state.values()]
        for role, inner in by_role.items():
            path = join(site.path, inner)
            linear_pieces[path] = _pieces_of_role(declared, site, role, path)
    pieces: list[Piece] = []
    for path in paths:
        pieces += linear_pieces.get(path) or declared.by_live.get(path) or [Piece(path, path)]
    return StateMap(pieces)


def _pieces_of_role(declared: StateMap, site: LinearSite, role: str, path: str) -> list[Piece]:
    """An array that `prepare` added to a linear layer is named after the layer's weight."""
    name = join(site.path, role)
    if pieces := declared.by_live.get(name):
        return [replace(piece, live=path) for piece in pieces]
    if pieces := declared.by_live.get(join(site.path, "weight")):
        return [Piece(join(piece.name.removesuffix(".weight"), role), path, piece.at) for piece in pieces]
    return [Piece(name, path)]


def declared_axes(model: Module) -> dict[str, LayerAxes]:
    """By path, the logical axes that modules declare for their linear layers with `layer_axes()`.

    Args:
        model: A torch or NNX module.
    """
    return {path: module.layer_axes() for path, module in walk(model) if hasattr(module, "layer_axes")}


def matrix_paths(model: Module) -> set[str]:
    """The paths of the parameters that are neither biases nor norms: those with two axes or more in one layer.

    Args:
        model: A torch or NNX module.
    """
    state = named_state(model)
    return {
        path
        for path, parameter in backend_of(model).parameters(model).items()
        if parameter.value.ndim - len(state.by_live[path][0].at) >= 2
    }


def output_head(model: Module) -> Module | None:
    """A language model's head or a scorer's, or None if it offers none.

    Args:
        model: A module. It offers its head by `get_output_embeddings()`, as transformers' models do.
    """
    if LABELS.own(model) is not None:
        return getattr(model, SCORE)
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def declared_state_map(model: Module) -> StateMap:
    """The `StateMap` that a model declares, from a checkpoint's names to its paths before `prepare`.

    Args:
        model: A module. Without a method `state_map()`, names and paths are equal, and the map is empty.
    """
    if callable(getattr(model, "state_map", None)):
        return cast(StateMap, model.state_map())
    return StateMap(())
