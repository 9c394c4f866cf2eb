"""Looks at and edits a `torch.nn.Module` or a `flax.nnx.Module` in the same terms.

A *path* is a dotted address in the live model. A *name* is what plans, seeds and adapter files call
the same thing. They differ where a layer is wrapped, and in a model that has a `state_map()`
method: the path of a stack of layers has one name for each layer.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Protocol, TypeAlias, cast

from meshwright.arrays import Array
from meshwright.errors import UsageError
from meshwright.linear import LayerAxes, LinearLayer, LinearLayout
from meshwright.modules.keys import Key
from meshwright.state_map import Index, Piece, StateMap

__all__ = [
    "BASE",
    "LAYOUT",
    "Backend",
    "Base",
    "LinearSite",
    "Module",
    "Parameter",
    "backend",
    "backend_of",
    "blocks",
    "declared_axes",
    "join",
    "layout_of",
    "linear_sites",
    "matrix_paths",
    "named_state",
    "output_head",
    "own_map",
    "submodule",
    "walk",
]

Module: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class Parameter:
    """A parameter's value. Tied paths have the same `identity`."""

    value: Array
    trainable: bool
    identity: int


@dataclass(frozen=True)
class Base:
    """The frozen parameters under a model's adapter, which checkpoints do not copy.

    They record its `name`, its `revision` and its `fingerprint`, which by default they compute from the values.
    """

    paths: frozenset[str]
    name: str | None = None
    revision: str | None = None
    fingerprint: str | None = None


#: Of a model that has an adapter.
BASE = Key[Base]("base")
#: Of a linear layer that was changed in place, and kept its class.
LAYOUT = Key[LinearLayout]("layout")


class Backend(Protocol):
    """What differs between the frameworks. The modules `torch` and `jax` here provide it."""

    NAME: str
    CONTAINERS: tuple[type, ...]

    def children(self, module: Module) -> dict[str, Module]: ...
    def parameters(self, module: Module) -> dict[str, Parameter]: ...
    def can_call(self, module: Module) -> bool: ...
    def set_child(self, module: Module, name: str, child: Module) -> None: ...
    def assign(self, module: Module, path: str, value: Array) -> None: ...
    def fill(self, module: Module, path: str, read: Callable[[Index], Array], device: Any) -> None: ...
    def set_trainable(self, module: Module, paths: set[str]) -> None: ...
    def stock_layout(self, module: Module) -> LinearLayout | None: ...
    def abstract(self, shape: tuple[int, ...], dtype: str) -> Array: ...
    def is_abstract(self, value: Array) -> bool: ...
    def spec_of(self, value: Array) -> tuple[tuple[str, ...], ...]: ...
    def cast(self, value: Array, dtype: str) -> Array: ...
    def from_numpy(self, value: Array, device: Any) -> Array: ...
    def to_numpy(self, value: Array, at: tuple[int, ...] = ()) -> Array: ...
    def find_device(self, name: str) -> Any: ...
    def local_devices(self) -> list[Any]: ...
    def name_of(self, device: Any) -> str: ...
    def free_bytes(self, device: Any) -> int: ...
    def device_of(self, value: Array) -> Any: ...
    def kind_of(self, device: Any) -> str: ...
    def has_bf16(self, device: Any) -> bool: ...
    def move(self, module: Module, device: Any) -> None: ...


def backend(framework: str) -> Backend:
    return cast(Backend, import_module(f"meshwright.modules.{framework}"))


def backend_of(model: Module) -> Backend:
    for framework, home in (("torch", "torch.nn"), ("jax", "flax.nnx")):
        if home in sys.modules and isinstance(model, sys.modules[home].Module):
            return backend(framework)
    raise UsageError(f"Expected a torch.nn.Module or a flax.nnx.Module, not {type(model).__name__}.")


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def submodule(model: Module, path: str) -> Module:
    children = backend_of(model).children
    for part in path.split(".") if path else ():
        model = children(model)[part]
    return model


def walk(module: Module, path: str = "") -> Iterator[tuple[str, Module]]:
    """Every module with its path, parents first."""
    yield path, module
    for name, child in backend_of(module).children(module).items():
        yield from walk(child, join(path, name))


def blocks(module: Module, path: str = "") -> Iterator[str]:
    """The members of the outermost lists of modules that have weights and can be called."""
    backend = backend_of(module)
    for name, child in backend.children(module).items():
        is_member = isinstance(module, backend.CONTAINERS) and backend.can_call(child)
        if is_member and backend.parameters(child):
            yield join(path, name)
        else:
            yield from blocks(child, join(path, name))


def layout_of(module: Module) -> LinearLayout | None:
    """The layout of a linear layer, ours or the framework's own. None for any other module."""
    if (given := LAYOUT.own(module)) is not None:
        return given
    if isinstance(module, LinearLayer):
        return module.linear_layout()
    return backend_of(module).stock_layout(module)


@dataclass(frozen=True, eq=False)
class LinearSite:
    """A linear layer, and where it is in a model."""

    path: str
    names: tuple[str, ...]
    module: Module
    layout: LinearLayout

    def path_of(self, role: str) -> str:
        return join(self.path, self.layout.parameters[role].path)

    def parameter_paths(self) -> list[str]:
        return list(map(self.path_of, self.layout.parameters))


def linear_sites(model: Module) -> list[LinearSite]:
    """Every linear layer. A wrapper counts once, together with the layer that it wraps."""
    own = own_map(model)
    children = backend_of(model).children

    def visit(path: str, module: Module) -> Iterator[LinearSite]:
        if (layout := layout_of(module)) is None:
            for name, child in children(module).items():
                yield from visit(join(path, name), child)
        else:
            pieces = own.by_live.get(join(path, "weight"))
            names = [piece.name.removesuffix(".weight") for piece in pieces] if pieces else [path]
            yield LinearSite(path, tuple(names), module, layout)

    return list(visit("", model))


def named_state(model: Module, *, buffers: bool = False) -> StateMap:
    """Relates the name of every parameter, those that `prepare` added too, to its path.

    With `buffers`, it also has the `state` of linear layers.
    """
    own = own_map(model)
    paths = list(backend_of(model).parameters(model))
    pieces: dict[str, list[Piece]] = {}
    for site in linear_sites(model):
        state = dict(site.layout.state if buffers else ())
        paths += [join(site.path, inner) for inner in state.values()]
        for role, inner in ({role: item.path for role, item in site.layout.parameters.items()} | state).items():
            path = join(site.path, inner)
            name = join(site.path, role)
            found = own.by_live.get(name) or [
                Piece(piece.name.removesuffix("weight") + role, path, piece.at)
                for piece in own.by_live.get(join(site.path, "weight"), ())
            ]
            pieces[path] = [replace(piece, live=path) for piece in found] or [Piece(name, path)]
    return StateMap(
        piece for path in paths for piece in pieces.get(path) or own.by_live.get(path) or [Piece(path, path)]
    )


def declared_axes(model: Module) -> dict[str, LayerAxes]:
    """By path, what the modules say of their linear layers."""
    return {path: module.layer_axes() for path, module in walk(model) if hasattr(module, "layer_axes")}


def matrix_paths(model: Module) -> set[str]:
    """The parameters that are neither biases nor norms: those with two axes or more in one layer."""
    state = named_state(model)
    return {
        path
        for path, parameter in backend_of(model).parameters(model).items()
        if parameter.value.ndim - len(state.by_live[path][0].at) >= 2
    }


def output_head(model: Module) -> Module | None:
    """A language model's head, which it offers by the method that transformers' models have."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def own_map(model: Module) -> StateMap:
    """Relates a checkpoint's names to the paths before `prepare`, where the model says that they differ."""
    return cast(StateMap, model.state_map()) if callable(getattr(model, "state_map", None)) else StateMap(())
