"""The backend for NNX modules, optax states and other pytrees."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
from flax import nnx

from meshwright import StateMap, UsageError
from meshwright.arrays import is_array
from meshwright.files.host_arrays import HostArray
from meshwright.modules import BASE, declared_state_map, join, named_state, walk
from meshwright.modules.jax import Frozen, variable
from meshwright.modules.jax.offloaded import is_offloaded
from meshwright.state_map import Piece
from meshwright_checkpoint.changes.jax import digests
from meshwright_checkpoint.state import codes
from meshwright_checkpoint.state.jax.key_paths import dotted_path
from meshwright_checkpoint.state.jax.optimizers import capture_optimizer, restore_optimizer
from meshwright_checkpoint.state.kinds import Branch, Holder, Kind, Model, Optimizer

# What Flax's layers call the parameter that PyTorch's call `weight`.
_WEIGHT_NAMES = {nnx.Linear: "kernel", nnx.Embed: "embedding", nnx.LayerNorm: "scale", nnx.RMSNorm: "scale"}


def kind_of(x: Any) -> Kind | None:
    if hasattr(type(x), "load_state_dict"):
        return None
    if isinstance(x, nnx.Optimizer) or _is_optax_state(x):
        return Optimizer(capture_optimizer, restore_optimizer)
    if isinstance(x, nnx.Variable):
        return Holder(x.get_value, x.set_value, fixed=True)
    if isinstance(x, nnx.Module):
        return _as_model(x)
    if isinstance(x, nnx.Pytree):
        return Holder(lambda: nnx.to_pure_dict(nnx.state(x)), partial(nnx.update, x), fixed=True)
    return None


def pytree(x: Any) -> Branch | None:
    keyed_children, treedef = jax.tree.flatten_with_path(x, is_leaf=lambda item: item is not x)
    if jax.tree_util.treedef_is_leaf(treedef) and keyed_children:
        return None
    children = {dotted_path(keys): child for keys, child in keyed_children}

    def rebuild(new: dict[str, Any]) -> Any:
        return jax.tree.unflatten(treedef, [new[key] for key in children])

    return Branch("dict", children, rebuild, mutable=False)


def generators() -> dict[str, Holder]:
    return {}


def _is_optax_state(x: Any) -> bool:
    if type(x) is tuple:  # A chain's.
        return bool(x) and all(map(_is_optax_state, x))
    if not isinstance(x, tuple):
        return False
    return type(x).__module__.startswith("optax") or "stacks" in getattr(x, "_fields", ())


def _as_model(module: Any) -> Model:
    keys_by_path = {}
    values = {}
    variable_types = {}
    for keys, item in nnx.to_flat_state(nnx.state(module)):
        path = ".".join(map(str, keys))
        keys_by_path[path] = keys
        value = item.get_value() if isinstance(item, nnx.Variable) else item
        values[path] = value.array if is_offloaded(value) else value
        variable_types[path] = type(item)
    arrays = {path: value for path, value in values.items() if is_array(value)}
    parameter_paths = [path for path in arrays if issubclass(variable_types[path], nnx.Param | Frozen)]

    def load(new_arrays: dict[str, Any], extra: dict[str, Any]) -> None:
        # What is offloaded has been filled in place.
        replaced = {path: value for path, value in (new_arrays | extra).items() if not isinstance(value, HostArray)}
        flat = {keys_by_path[path]: value for path, value in replaced.items() if path in keys_by_path}
        nnx.update(module, nnx.from_flat_state(flat))

    return Model(
        framework="jax",
        arrays=arrays,
        trains={path: issubclass(variable_types[path], nnx.Param) for path in parameter_paths},
        optional=frozenset(path for path in arrays if issubclass(variable_types[path], nnx.RngState)),
        extra={path: value for path, value in values.items() if path not in arrays},
        base=BASE.get(module),
        layout=partial(_layout, module),
        load=load,
        meanings=partial(codes.of_layers, module),
        digests=digests,
    )


def _layout(module: Any) -> StateMap:
    """Flax's stock layers take PyTorch's names and layouts, unless the model has a map of its own for them."""
    try:
        pieces = named_state(module, buffers=True).pieces
    except UsageError:  # It has parameters that only `prepare` could not reach.
        return StateMap(())
    mapped_by_model = declared_state_map(module).by_name
    stock_weights = {
        join(path, name): name
        for path, layer in walk(module)
        for layer_class, name in _WEIGHT_NAMES.items()
        if isinstance(layer, layer_class)
    }

    def as_in_torch(piece: Piece) -> Piece:
        if piece.live not in stock_weights or piece.name in mapped_by_model:
            return piece
        if variable(module, piece.live).get_value().ndim > 2:
            return piece
        layer_name = piece.name.rpartition(".")[0]
        return replace(piece, name=join(layer_name, "weight"), transposed=stock_weights[piece.live] == "kernel")

    return StateMap(map(as_in_torch, pieces))
