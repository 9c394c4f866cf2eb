"""Saves and restores the state of PyTorch's optimizers, also from a checkpoint that optax wrote.

A slot is state with its parameter's shape, such as Adam's first moment. To take over from optax, an optimizer names its
`slots`, and one that wraps an `inner` one its `own_slots`. Its state dict may have `stacks`.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from meshwright.adam.torch import ElementwiseAdamW
from meshwright.files.host_arrays import disk_of
from meshwright.modules.torch import from_numpy, is_sharded, local
from meshwright_checkpoint.nodes import Node, child_path
from meshwright_checkpoint.state.capture import Snapshot
from meshwright_checkpoint.state.places import Place
from meshwright_checkpoint.state.read_plan import Deferred
from meshwright_checkpoint.state.restoration import Restoration
from meshwright_checkpoint.state.stacks import Stack

# A slot's name in a checkpoint, by its key in an optimizer's state. Other slots keep their keys.
_SLOT_NAMES = {"exp_avg": "first_moment", "exp_avg_sq": "second_moment", "momentum_buffer": "momentum"}
# The stock optimizers whose slots mean the same in optax.
_PORTABLE_SLOT_KEYS = {torch.optim.Adam: ("exp_avg", "exp_avg_sq"), torch.optim.SGD: ("momentum_buffer",)}
# An optimizer's parameters in order, each with its place.
_Parameters = list[tuple[Tensor, Place]]
_steps_begun: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def capture_optimizer(optimizer: Any, snapshot: Snapshot, path: str) -> Deferred:
    """Capture what a scheduler may change now. The result captures the rest, and gives the node's content."""
    if snapshot.is_lazy and optimizer not in _steps_begun:  # A fused step leaves its tensors' versions alone.
        _steps_begun[optimizer] = 0
        optimizer.register_step_pre_hook(_count_step)
    snapshot.watch(partial(_steps_begun.get, optimizer))
    state_dict = dict(optimizer.state_dict())
    parameter_states = state_dict.pop("state")
    for stack in state_dict.pop("stacks", ()):
        snapshot.add_array(Stack(**stack).place(path), stack["value"], "first")
    groups = [_hyperparameters(group) for group in state_dict.pop("param_groups")]
    extra = snapshot.capture(state_dict | {"param_groups": groups}, f"{path}%extra")
    return partial(_capture_parameter_states, optimizer, parameter_states, extra, snapshot, path)


def restore_optimizer(optimizer: Any, content: dict[str, Any], restoration: Restoration, path: str) -> Deferred:
    """A new optimizer has no state yet, so the checkpoint says what there is, and the parameters where it goes."""
    parameters = _placed_parameters(optimizer, restoration.current)
    state_dict = optimizer.state_dict()
    groups = state_dict["param_groups"]
    stacks = [Stack(**stack) for stack in state_dict.get("stacks", ())]
    if content["framework"] == "torch":
        if content["kind"] != _kind(optimizer):
            return restoration.mismatches.report(f"{path} was {content['kind']} and is {_kind(optimizer)}")
        slots = content["slots"]
        extra = restoration.plan(content["extra"], None, f"{path}%extra")
        if difference := _group_difference(content["extra"], _group_members(optimizer, parameters), path):
            return restoration.mismatches.report(difference)
    else:
        slots = _portable_slots(optimizer)
        if not _can_take_over(optimizer, slots, content["slots"]):
            return restoration.mismatches.report(
                f"{_kind(optimizer)} cannot take over the state that {path} had in JAX"
            )
        extra = _extra_from_optax(optimizer, parameters, groups, restoration, path)
    stack_values = [restoration.reads.values_for(stack.place(path), stack.value) for stack in stacks]
    slot_values = [_plan_slots(parameter, place, slots, restoration, path) for parameter, place in parameters]
    step_name = child_path(path, "step")
    restoration.reads.check_all_used(f"{path}/", ignore=lambda name: name == step_name)

    def load() -> Any:
        restored = extra()
        restored["state"] = _parameter_states(parameters, slot_values, restored.get("state", {}))
        _drop_absent_states(restored["state"], parameters, getattr(optimizer, "own_slots", ()))
        pairs = zip(groups, restored["param_groups"], strict=True)
        restored["param_groups"] = [group | _hyperparameters(saved_group) for group, saved_group in pairs]
        if stacks:
            restored["stacks"] = [
                {"value": _placed_like(stack.value, *values()), "names": stack.names}
                for stack, values in zip(stacks, stack_values, strict=True)
            ]
        optimizer.load_state_dict(restored)
        return optimizer

    return load


def _count_step(optimizer: Any, *_: Any) -> None:
    _steps_begun[optimizer] += 1


def _capture_parameter_states(
    optimizer: Any, parameter_states: dict[int, Any], extra: Node, snapshot: Snapshot, path: str
) -> dict[str, Any]:
    slots = {}
    # By parameter, the state that is no slot.
    other_states: dict[str, dict[str, Any]] = {}
    step = None
    parameters = _placed_parameters(optimizer, snapshot)
    for number, (parameter, place) in enumerate(parameters):
        for key, value in parameter_states.get(number, {}).items():
            if key != "step" and isinstance(value, Tensor) and value.shape == parameter.shape:
                slot_name = _SLOT_NAMES.get(key, key)
                slots[slot_name] = key
                snapshot.add_array(_slot_place(path, slot_name, place), value, "any")
                continue
            other_states.setdefault(place.label, {})[key] = value
            if key == "step" and step is None:
                step = value
    if step is not None:  # Rank 0 writes all steps, and the other stages have taken as many.
        other_states |= {place.label: {"step": step} for _, place in parameters if place.is_absent}
    if isinstance(step, Tensor):
        snapshot.add_array(Place(child_path(path, "step")), step, "first")
    extra["dict"]["state"] = snapshot.capture(other_states, f"{path}%extra/state", is_optimizer_state=True)
    for group, labels in zip(extra["dict"]["param_groups"], _group_members(optimizer, parameters), strict=True):
        group["dict"]["params"] = labels
    return {"framework": "torch", "kind": _kind(optimizer), "slots": slots, "extra": extra}


def _placed_parameters(optimizer: Any, snapshot: Snapshot) -> _Parameters:
    """Parameters are named as in their model, or numbered if the state does not have it."""
    owners = {id(x): (placed, live) for placed in snapshot.models for live, x in placed.model.arrays.items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    model_paths = {owners[id(parameter)][0].path for parameter in parameters if id(parameter) in owners}
    # The names have their model's path only if the optimizer trains several models.
    prefix = None if len(model_paths) > 1 else ""

    def place(number: int, parameter: Tensor) -> Place:
        if id(parameter) not in owners:
            return Place(f"#{number}")
        placed, live = owners[id(parameter)]
        return placed.place(live, prefix)

    return [(parameter, place(number, parameter)) for number, parameter in enumerate(parameters)]


def _slot_place(path: str, slot_name: str, parameter_place: Place) -> Place:
    return replace(parameter_place, prefix=f"{child_path(path, slot_name)}/{parameter_place.prefix}")


def _kind(optimizer: Any) -> str:
    name = type(optimizer).__name__
    is_ours = hasattr(optimizer, "slots") or hasattr(optimizer, "own_slots")
    return f"{name}({optimizer.kind})" if is_ours else name


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _group_members(optimizer: Any, parameters: _Parameters) -> list[list[str]]:
    """For each parameter group, the sorted names of its parameters."""
    labels = {id(parameter): place.label for parameter, place in parameters}
    return [sorted(labels[id(parameter)] for parameter in group["params"]) for group in optimizer.param_groups]


def _group_difference(extra: Node, members: list[list[str]], path: str) -> str | None:
    """Describe the first parameter group that has other members than it had."""
    saved_members = [group["dict"]["params"] for group in extra["dict"]["param_groups"]]
    pairs: Any = zip_longest(saved_members, members, fillvalue=())
    for number, (saved, current) in enumerate(pairs):
        if saved != current:
            example = min(set(saved) ^ set(current), default="size")
            return f"group {number} of {path} differs in {example}"
    return None


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner", optimizer)


def _portable_slot_keys(inner: Any) -> tuple[str, ...]:
    if isinstance(inner, ElementwiseAdamW):
        return tuple(dict(inner.moments))
    if hasattr(inner, "slots"):
        return tuple(inner.slots)
    return next((keys for stock_class, keys in _PORTABLE_SLOT_KEYS.items() if isinstance(inner, stock_class)), ())


def _portable_slots(optimizer: Any) -> dict[str, str]:
    """The keys of the slots that it can take over from optax, by their names in a checkpoint."""
    keys = (*_portable_slot_keys(_inner(optimizer)), *getattr(optimizer, "own_slots", ()))
    return {_SLOT_NAMES.get(key, key): key for key in keys}


def _can_take_over(optimizer: Any, slots: dict[str, str], saved_slots: dict[str, str]) -> bool:
    is_sgd_without_momentum = isinstance(_inner(optimizer), torch.optim.SGD) and not saved_slots
    return slots.keys() == saved_slots.keys() or is_sgd_without_momentum


def _extra_from_optax(
    optimizer: Any, parameters: _Parameters, groups: list[dict[str, Any]], restoration: Restoration, path: str
) -> Deferred:
    """What stands in for a PyTorch checkpoint's `extra`: the current groups, and the step count if it has one."""
    inner = _inner(optimizer)
    extra: dict[str, Any] = {"param_groups": groups}
    has_moments = bool(_portable_slot_keys(inner)) and not isinstance(inner, torch.optim.SGD)
    if has_moments or hasattr(inner, "slots"):
        step = float(restoration.saved.read(child_path(path, "step")))
        extra["state"] = {place.label: {"step": torch.tensor(step)} for _, place in parameters}
    return extra.copy


def _plan_slots(
    parameter: Tensor, place: Place, slots: dict[str, str], restoration: Restoration, path: str
) -> dict[str, Deferred]:
    """Plan to read the slots that the checkpoint has for one parameter, by key."""
    planned = {}
    for slot_name, key in slots.items():
        slot_place = _slot_place(path, slot_name, place)
        if slot_place.label in restoration.manifest.tensors:
            planned[key] = restoration.reads.values_for(slot_place, parameter, any_dtype=True)
    return planned


def _parameter_states(
    parameters: _Parameters, slot_values: list[dict[str, Deferred]], other_states: dict[str, dict[str, Any]]
) -> dict[int, dict[str, Any]]:
    """The `state` of a state dict, from the slots that were read and the rest of each parameter's state."""
    states = {}
    for number, ((parameter, place), planned) in enumerate(zip(parameters, slot_values, strict=True)):
        slots = {key: _placed_like(parameter, *values()) for key, values in planned.items()}
        if state := other_states.get(place.label, {}) | slots:
            states[number] = state
    return states


def _drop_absent_states(states: dict[int, dict[str, Any]], parameters: _Parameters, own_slots: Collection[str]) -> None:
    """Another stage's parameter never takes a step here. A wrapper has its own slots for it all the same."""
    for number, (_, place) in enumerate(parameters):
        if place.is_absent and number in states:
            states[number] = {key: value for key, value in states[number].items() if key in own_slots}


@torch.no_grad()
def _placed_like(parameter: Tensor, shard: Any = None) -> Tensor:
    """A tensor with the parameter's device, layout and sharding, whose local values are those of a NumPy array."""
    if shard is None:  # Another stage of a pipeline has it.
        return torch.empty_like(parameter, requires_grad=False)
    value = from_numpy(shard, torch.device("cpu"))
    if parameter.is_cpu and parameter.is_contiguous() and not is_sharded(parameter):
        return value
    result = torch.empty_like(parameter, dtype=value.dtype, requires_grad=False)
    if disk_of(value.data_ptr()) is None:
        local(result).copy_(value)
    else:  # It is to stay there.
        local(result).data = value
    return result
