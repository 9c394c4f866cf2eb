"""NNX modules, optax states and other pytrees."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from meshwright import StateMap, UsageError
from meshwright.arrays import is_array
from meshwright.modules import BASE, join, named_state, own_map, walk
from meshwright.modules.jax import Frozen, variable
from meshwright.state_map import Piece, extent
from meshwright_checkpoint.arrays.jax import boxes, fill
from meshwright_checkpoint.changes.jax import digests
from meshwright_checkpoint.nodes import child
from meshwright_checkpoint.state import codes
from meshwright_checkpoint.state.capture import Snapshot
from meshwright_checkpoint.state.kinds import Branch, Holder, Kind, Model, Optimizer
from meshwright_checkpoint.state.places import Place, PlacedModel
from meshwright_checkpoint.state.restoration import Later, Restoration
from meshwright_checkpoint.state.stacks import Stack

_NEUTRAL = {"mu": "first_moment", "nu": "second_moment", "trace": "momentum"}
# What these layers call the parameter that PyTorch's call weight.
_WEIGHTS = {nnx.Linear: "kernel", nnx.Embed: "embedding", nnx.LayerNorm: "scale", nnx.RMSNorm: "scale"}


def kind_of(x: Any) -> Kind | None:
    if hasattr(type(x), "load_state_dict"):
        return None
    if isinstance(x, nnx.Optimizer) or _is_optax(x):
        return Optimizer(sys.modules[__name__])
    if isinstance(x, nnx.Variable):
        return Holder(x.get_value, x.set_value, fixed=True)
    if isinstance(x, nnx.Module):
        return _model(x)
    if isinstance(x, nnx.Pytree):
        return Holder(lambda: nnx.to_pure_dict(nnx.state(x)), partial(nnx.update, x), fixed=True)
    return None


def pytree(x: Any) -> Branch | None:
    pairs, structure = jax.tree.flatten_with_path(x, is_leaf=lambda item: item is not x)
    if jax.tree_util.treedef_is_leaf(structure) and pairs:
        return None
    children = {_dotted(keys): item for keys, item in pairs}
    return Branch("dict", children, lambda new: jax.tree.unflatten(structure, [new[key] for key in children]), False)


def generators() -> dict[str, Holder]:
    return {}


def _is_optax(x: Any) -> bool:
    if type(x) is tuple:
        return bool(x) and all(map(_is_optax, x))
    return isinstance(x, tuple) and (type(x).__module__.startswith("optax") or "stacks" in getattr(x, "_fields", ()))


def _dotted(keys: Any) -> str:
    """An NNX variable holds its array as `value`, which is no part of its path."""
    is_variable = len(keys) > 1 and keys[-1] == jax.tree_util.GetAttrKey("value")
    return jax.tree_util.keystr(keys[:-1] if is_variable else keys, simple=True, separator=".")


def _model(module: Any) -> Model:
    flat = {".".join(map(str, keys)): (keys, item) for keys, item in nnx.to_flat_state(nnx.state(module))}
    values = {path: item.get_value() if isinstance(item, nnx.Variable) else item for path, (_, item) in flat.items()}
    arrays = {path: value for path, value in values.items() if is_array(value)}
    kinds = {path: type(flat[path][1]) for path in arrays}

    def update(*parts: dict[str, Any]) -> None:
        given = {flat[path][0]: value for part in parts for path, value in part.items() if path in flat}
        nnx.update(module, nnx.from_flat_state(given))

    return Model(
        "jax",
        arrays,
        {path: issubclass(kind, nnx.Param) for path, kind in kinds.items() if issubclass(kind, nnx.Param | Frozen)},
        frozenset(path for path, kind in kinds.items() if issubclass(kind, nnx.RngState)),
        {path: value for path, value in values.items() if path not in arrays},
        BASE.get(module),
        partial(_layout, module),
        update,
        partial(codes.of_layers, module),
        digests,
    )


def _layout(module: Any) -> StateMap:
    """Flax's own layers take PyTorch's names and layouts, unless the model says otherwise."""
    try:
        pieces = named_state(module, buffers=True).pieces
    except UsageError:  # It has parameters that only `prepare` could not reach.
        return StateMap(())
    own = own_map(module).by_name
    stock = {
        join(path, name): name for path, it in walk(module) for kind, name in _WEIGHTS.items() if isinstance(it, kind)
    }

    def neutral(piece: Piece) -> Piece:
        if piece.live not in stock or piece.name in own or variable(module, piece.live).get_value().ndim > 2:
            return piece
        name = join(piece.name.rpartition(".")[0], "weight")
        return replace(piece, name=name, transposed=stock[piece.live] == "kernel")

    return StateMap(map(neutral, pieces))


@dataclass(frozen=True)
class _Parts:
    """An optimizer's leaves by dotted path. Those in `places` mirror a model's parameters, and are named after them."""

    leaves: dict[str, Any]
    places: dict[str, Place]
    slots: dict[str, str]
    rebuild: Callable[[dict[str, Any]], Any]

    @property
    def others(self) -> dict[str, Any]:
        return {key: leaf for key, leaf in self.leaves.items() if key not in self.places}

    @property
    def counters(self) -> list[str]:
        """The moments' own comes first."""
        keys = [key for key in self.others if key.rpartition(".")[2] in ("count", "step")]
        owners = {slot.rpartition(".")[0] for slot in self.slots.values()}
        return sorted(keys, key=lambda key: key.rpartition(".")[0] not in owners)


def _parts(optimizer: Any, models: list[PlacedModel], path: str) -> _Parts:
    is_object = isinstance(optimizer, nnx.Optimizer)
    pairs, structure = jax.tree.flatten_with_path(nnx.state(optimizer) if is_object else optimizer)
    leaves = {_dotted(keys): leaf for keys, leaf in pairs}
    whole, prefix = (optimizer.opt_state, "opt_state.") if is_object else (optimizer, "")
    nodes = jax.tree.leaves_with_path(whole, is_leaf=lambda node: isinstance(node, Stack))
    stacks = {f"{prefix}{_dotted(keys)}": node.place(path) for keys, node in nodes if isinstance(node, Stack)}
    stacked = {key: stacks[own] for key in leaves if (own := key.removesuffix(".value")) in stacks}

    def rebuild(values: dict[str, Any]) -> Any:
        tree = jax.tree.unflatten(structure, [values[key] for key in leaves])
        if is_object:
            nnx.update(optimizer, tree)
        return optimizer if is_object else tree

    matches = [(placed, _mirrors(leaves, placed.model)) for placed in models if placed.model.framework == "jax"]
    if not matches:
        return _Parts(leaves, stacked, {}, rebuild)
    placed, mirrors = max(matches, key=lambda match: len(match[1]))
    short = {slot: _NEUTRAL.get(last := slot.rpartition(".")[2], last) for slot, _ in mirrors.values()}
    uses = Counter([*short.values(), "step"])
    names = {slot: name if uses[name] == 1 else slot for slot, name in short.items()}
    places = {key: placed.place(live, f"{child(path, names[slot])}/") for key, (slot, live) in mirrors.items()}
    return _Parts(leaves, places | stacked, {name: slot for slot, name in names.items()}, rebuild)


def _mirrors(leaves: dict[str, Any], model: Model) -> dict[str, tuple[str, str]]:
    """For each leaf whose path ends in a parameter's, and that has its shape: what comes before, and that path."""
    found = {}
    for key, leaf in leaves.items():
        for dot in (i for i, letter in enumerate(key) if letter == "."):
            if (live := key[dot + 1 :]) in model.trains and getattr(leaf, "shape", None) == model.arrays[live].shape:
                found[key] = key[:dot], live
                break
    return found


def capture_optimizer(optimizer: Any, snapshot: Snapshot, path: str) -> Later:
    parts = _parts(optimizer, snapshot.models, path)
    for key, place in parts.places.items():
        snapshot.add(place, parts.leaves[key], "any")
    for key in parts.counters[:1]:
        snapshot.node(parts.leaves[key], child(path, "step"))
    extra = snapshot.node(parts.others, f"{path}%extra")
    return lambda: {"framework": "jax", "kind": "optax", "slots": parts.slots, "extra": extra}


def restore_optimizer(optimizer: Any, content: dict[str, Any], restoration: Restoration, path: str) -> Later:
    parts = _parts(optimizer, restoration.current.models, path)
    # torch makes an optimizer's state at its first update, which accumulation may not have reached.
    tensors = restoration.manifest.tensors
    is_unused = child(path, "calls") in tensors and child(path, "step") not in tensors
    # With gradients wider than the parameters, the moments widen in the first step.
    laters = {
        key: partial(_full, parts.leaves[key], 0)
        if is_unused and place.label not in tensors
        else restoration.into(place, parts.leaves[key], any_dtype=True)
        for key, place in parts.places.items()
    }
    restoration.check_all_taken(f"{path}/", but=child(path, "step").__eq__)
    if content["framework"] == "jax":
        extra = restoration.plan(content["extra"], parts.others, f"{path}%extra")
    elif odd := [key for key, leaf in parts.others.items() if np.shape(leaf)]:
        return restoration.differs(f"{content['kind']} had nothing in PyTorch for {child(path, odd[0])}")
    else:
        extra = _counted(parts, restoration, child(path, "step"), 0 if is_unused else restoration.saved.step)
    return lambda: parts.rebuild(extra() | {key: later() for key, later in laters.items()})


def _counted(parts: _Parts, restoration: Restoration, name: str, default: int) -> Later:
    """From PyTorch, every counter takes the number of steps, a schedule's too."""
    steps = restoration.saved.read(name) if name in restoration.manifest.tensors else default
    return lambda: parts.others | {key: _full(parts.leaves[key], steps) for key in parts.counters}


def _full(x: Any, value: Any) -> Any:
    return fill(x, [np.full(extent(index), value).astype(x.dtype) for index in boxes(x)])
