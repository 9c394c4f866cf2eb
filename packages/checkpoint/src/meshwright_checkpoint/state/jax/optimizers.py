"""Saves and restores optax states and NNX optimizers, also from a checkpoint that PyTorch wrote.

A slot is a subtree with the structure and shapes of a model's parameters, such as Adam's first moment.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from meshwright.state_map import extent
from meshwright_checkpoint.arrays.jax import fill, local_boxes
from meshwright_checkpoint.nodes import child_path
from meshwright_checkpoint.state.capture import Snapshot
from meshwright_checkpoint.state.jax.key_paths import dotted_path
from meshwright_checkpoint.state.kinds import Model
from meshwright_checkpoint.state.places import Place, PlacedModel
from meshwright_checkpoint.state.read_plan import Deferred
from meshwright_checkpoint.state.restoration import Restoration
from meshwright_checkpoint.state.stacks import Stack

# A slot's name in a checkpoint, by its field in optax. Other slots keep their fields' names.
_SLOT_NAMES = {"mu": "first_moment", "nu": "second_moment", "trace": "momentum"}


@dataclass(frozen=True)
class _FlatState:
    """An optimizer's state, flattened.

    Attributes:
        leaves: All its leaves, by dotted path.
        places: The places of the leaves that are named tensors in a checkpoint: those of slots, and stacks.
        slots: Each slot's dotted path, by its name in a checkpoint.
        rebuild: Takes new leaves, and gives the optimizer with those.
    """

    leaves: dict[str, Any]
    places: dict[str, Place]
    slots: dict[str, str]
    rebuild: Callable[[dict[str, Any]], Any]

    @property
    def other_leaves(self) -> dict[str, Any]:
        return {key: leaf for key, leaf in self.leaves.items() if key not in self.places}

    @property
    def step_counters(self) -> list[str]:
        """The paths of the leaves that count steps. One that lies beside the slots comes first."""
        keys = [key for key in self.other_leaves if _field(key) in ("count", "step")]
        slot_parents = {_parent(slot) for slot in self.slots.values()}
        return sorted(keys, key=lambda key: _parent(key) not in slot_parents)


def capture_optimizer(optimizer: Any, snapshot: Snapshot, path: str) -> Deferred:
    """Add the optimizer's arrays to the snapshot. The result gives the node's content."""
    flat = _flatten(optimizer, snapshot.models, path)
    for key, place in flat.places.items():
        snapshot.add_array(place, flat.leaves[key], "any")
    if counters := flat.step_counters:
        snapshot.capture(flat.leaves[counters[0]], child_path(path, "step"))
    extra = snapshot.capture(flat.other_leaves, f"{path}%extra")
    return lambda: {"framework": "jax", "kind": "optax", "slots": flat.slots, "extra": extra}


def restore_optimizer(optimizer: Any, content: dict[str, Any], restoration: Restoration, path: str) -> Deferred:
    """Plan the optimizer's reads. The result gives the restored optimizer."""
    flat = _flatten(optimizer, restoration.current.models, path)
    tensors = restoration.manifest.tensors
    step_name = child_path(path, "step")
    # torch makes an optimizer's state at its first update, which gradient accumulation may not have reached.
    has_never_updated = child_path(path, "calls") in tensors and step_name not in tensors
    planned: dict[str, Deferred] = {}
    for key, place in flat.places.items():
        if has_never_updated and place.label not in tensors:
            planned[key] = partial(_full_like, flat.leaves[key], 0)
        else:  # With gradients wider than the parameters, the moments widen in the first step.
            planned[key] = restoration.reads.fill(place, flat.leaves[key], any_dtype=True)
    restoration.reads.check_all_used(f"{path}/", ignore=lambda name: name == step_name)
    if content["framework"] == "jax":
        other_leaves = restoration.plan(content["extra"], flat.other_leaves, f"{path}%extra")
    elif non_scalars := [key for key, leaf in flat.other_leaves.items() if np.shape(leaf)]:
        missing = child_path(path, non_scalars[0])
        return restoration.mismatches.report(f"{content['kind']} had nothing in PyTorch for {missing}")
    else:
        default_count = 0 if has_never_updated else restoration.saved.step
        count = restoration.saved.read(step_name) if step_name in tensors else default_count
        other_leaves = partial(_with_step_count, flat, count)
    return lambda: flat.rebuild(other_leaves() | {key: restore() for key, restore in planned.items()})


def _flatten(optimizer: Any, models: list[PlacedModel], path: str) -> _FlatState:
    is_nnx = isinstance(optimizer, nnx.Optimizer)
    keyed_leaves, treedef = jax.tree.flatten_with_path(nnx.state(optimizer) if is_nnx else optimizer)
    leaves = {dotted_path(keys): leaf for keys, leaf in keyed_leaves}

    def rebuild(new_leaves: dict[str, Any]) -> Any:
        tree = jax.tree.unflatten(treedef, [new_leaves[key] for key in leaves])
        if not is_nnx:
            return tree
        nnx.update(optimizer, tree)
        return optimizer

    stack_places = _stack_places(optimizer, leaves, path)
    candidates = [(placed, _slot_leaves(leaves, placed.model)) for placed in models if placed.model.framework == "jax"]
    if not candidates:
        return _FlatState(leaves, stack_places, {}, rebuild)
    # The optimizer's model is the one that most leaves match.
    placed, slot_leaves = max(candidates, key=lambda candidate: len(candidate[1]))
    names = _slot_names(slot for slot, _ in slot_leaves.values())
    places = {key: placed.place(live, f"{child_path(path, names[slot])}/") for key, (slot, live) in slot_leaves.items()}
    return _FlatState(leaves, places | stack_places, {name: slot for slot, name in names.items()}, rebuild)


def _stack_places(optimizer: Any, leaves: dict[str, Any], path: str) -> dict[str, Place]:
    """The places of the leaves that are the values of a `Stack`."""
    is_nnx = isinstance(optimizer, nnx.Optimizer)
    opt_state = optimizer.opt_state if is_nnx else optimizer
    prefix = "opt_state." if is_nnx else ""
    nodes = jax.tree.leaves_with_path(opt_state, is_leaf=lambda node: isinstance(node, Stack))
    by_stack = {prefix + dotted_path(keys): node.place(path) for keys, node in nodes if isinstance(node, Stack)}
    places = {}
    for key in leaves:
        if (stack_path := key.removesuffix(".value")) in by_stack:
            places[key] = by_stack[stack_path]
    return places


def _slot_leaves(leaves: dict[str, Any], model: Model) -> dict[str, tuple[str, str]]:
    """For each leaf whose path ends in a parameter's, and that has its shape: the slot's path, and the parameter's."""
    slot_leaves = {}
    for key, leaf in leaves.items():
        dots = (position for position, letter in enumerate(key) if letter == ".")
        for dot in dots:
            live = key[dot + 1 :]
            if live in model.trains and getattr(leaf, "shape", None) == model.arrays[live].shape:
                slot_leaves[key] = key[:dot], live
                break
    return slot_leaves


def _slot_names(slots: Iterable[str]) -> dict[str, str]:
    """Each slot's name in a checkpoint: the short one, or its whole path where that would be ambiguous."""
    short_names = {slot: _SLOT_NAMES.get(_field(slot), _field(slot)) for slot in slots}
    uses = Counter([*short_names.values(), "step"])
    return {slot: name if uses[name] == 1 else slot for slot, name in short_names.items()}


def _with_step_count(flat: _FlatState, count: Any) -> dict[str, Any]:
    """From PyTorch, every counter takes the number of steps, a schedule's too."""
    return flat.other_leaves | {key: _full_like(flat.leaves[key], count) for key in flat.step_counters}


def _full_like(x: Any, value: Any) -> Any:
    return fill(x, [np.full(extent(box), value).astype(x.dtype) for box in local_boxes(x)])


def _parent(key: str) -> str:
    return key.rpartition(".")[0]


def _field(key: str) -> str:
    return key.rpartition(".")[2]
