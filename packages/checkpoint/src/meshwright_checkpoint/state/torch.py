"""Modules, optimizers and generators of PyTorch.

To take over from optax, an optimizer names its `slots`, and one that wraps an `inner` one its `own_slots`. Its state
dict may have `stacks`.
"""

import sys
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from meshwright import StateMap
from meshwright.adam.torch import ElementwiseAdamW
from meshwright.modules import BASE, named_state
from meshwright.modules.torch import from_numpy, is_sharded, local
from meshwright.state_map import Piece
from meshwright_checkpoint.changes.torch import digests, sample
from meshwright_checkpoint.nodes import child
from meshwright_checkpoint.state import codes
from meshwright_checkpoint.state.capture import Snapshot
from meshwright_checkpoint.state.kinds import Holder, Kind, Model, Optimizer
from meshwright_checkpoint.state.places import Place
from meshwright_checkpoint.state.restoration import Later, Restoration
from meshwright_checkpoint.state.stacks import Stack

_NEUTRAL = {"exp_avg": "first_moment", "exp_avg_sq": "second_moment", "momentum_buffer": "momentum"}
# The optimizers whose state means the same in optax.
_CROSSING = {torch.optim.Adam: ("exp_avg", "exp_avg_sq"), torch.optim.SGD: ("momentum_buffer",)}
_steps_begun: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def kind_of(x: Any) -> Kind | None:
    if isinstance(x, nn.Module):
        return _model(x)
    if isinstance(x, torch.optim.Optimizer):
        return Optimizer(sys.modules[__name__])
    return Holder(x.get_state, x.set_state, per_process=True) if isinstance(x, torch.Generator) else None


def pytree(x: Any) -> None:
    return None


def generators() -> dict[str, Holder]:
    found = {"torch": Holder(torch.get_rng_state, torch.set_rng_state)}
    if (device := torch.accelerator.current_accelerator(check_available=True)) is not None:
        module = torch.get_device_module(device)
        if getattr(module, "is_initialized", lambda: True)():
            found[device.type] = Holder(module.get_rng_state, module.set_rng_state)
    return found


def _unwrapped(module: nn.Module) -> nn.Module | None:
    is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return dict(module.named_children()).get("module" if is_wrapper else "_orig_mod")


def _model(module: Any) -> Model:
    while (inner := _unwrapped(module)) is not None:
        module = inner
    # Under FSDP2, this also puts the shares back in the place of any gathered copies.
    state = module.state_dict(keep_vars=True)
    first = {id(value): path for path, value in reversed(state.items()) if isinstance(value, Tensor)}
    arrays = {path: value for path, value in state.items() if first.get(id(value)) == path}
    extra = {path: value for path, value in state.items() if not isinstance(value, Tensor)}

    def load(filled: dict[str, Tensor], extra: dict[str, Any]) -> None:
        """The tensors have been filled in place, but the module may have hooks of its own."""
        state.update(extra)
        module.load_state_dict(state)

    def layout() -> StateMap:
        """Without the wrappers of compiled blocks."""
        named = named_state(module, buffers=True).by_live
        pieces = (piece for path in arrays for piece in named.get(path) or [Piece(path, path)])
        return StateMap(replace(piece, name=piece.name.replace("_orig_mod.", "")) for piece in pieces)

    trains = {path: value.requires_grad for path, value in arrays.items() if isinstance(value, nn.Parameter)}
    base = BASE.get(module)
    meanings = partial(codes.of_layers, module)
    return Model("torch", arrays, trains, frozenset(), extra, base, layout, load, meanings, digests, sample)


def _places(optimizer: Any, snapshot: Snapshot) -> list[tuple[Tensor, Place]]:
    """Parameters are named as in their model, or numbered if the state does not have it."""
    known = {id(x): (placed, live) for placed in snapshot.models for live, x in placed.model.arrays.items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    several = len({known[id(x)][0].path for x in parameters if id(x) in known}) > 1

    def place(number: int, parameter: Tensor) -> Place:
        if id(parameter) not in known:
            return Place(f"#{number}")
        placed, live = known[id(parameter)]
        return placed.place(live, None if several else "")

    return [(parameter, place(number, parameter)) for number, parameter in enumerate(parameters)]


def _slot(path: str, name: str, place: Place) -> Place:
    return replace(place, prefix=f"{child(path, name)}/{place.prefix}")


def capture_optimizer(optimizer: Any, snapshot: Snapshot, path: str) -> Later:
    if snapshot.held and optimizer not in _steps_begun:  # A fused step leaves its tensors' versions alone.
        _steps_begun[optimizer] = 0
        optimizer.register_step_pre_hook(lambda it, *_: _steps_begun.update({it: _steps_begun[it] + 1}))
    snapshot.watch(partial(_steps_begun.get, optimizer))
    state = dict(optimizer.state_dict())
    held = state.pop("state")
    for stack in state.pop("stacks", ()):
        snapshot.add(Stack(**stack).place(path), stack["value"], "first")
    groups = [_options(group) for group in state.pop("param_groups")]
    extra = snapshot.node(state | {"param_groups": groups}, f"{path}%extra")
    return partial(_capture_slots, optimizer, held, extra, snapshot, path)


def _capture_slots(optimizer: Any, held: Any, extra: Any, snapshot: Snapshot, path: str) -> dict[str, Any]:
    slots = {}
    others = dict[str, Any]()
    step = None
    places = _places(optimizer, snapshot)
    for number, (parameter, place) in enumerate(places):
        for key, value in held.get(number, {}).items():
            if key != "step" and isinstance(value, Tensor) and value.shape == parameter.shape:
                slots[name := _NEUTRAL.get(key, key)] = key
                snapshot.add(_slot(path, name, place), value, "any")
            else:
                others.setdefault(place.label, {})[key] = value
                step = value if key == "step" and step is None else step
    if isinstance(step, Tensor):
        snapshot.add(Place(child(path, "step")), step, "first")
    extra["dict"]["state"] = snapshot.node(others, f"{path}%extra/state", steady=True)
    for group, labels in zip(extra["dict"]["param_groups"], _members(optimizer, places), strict=True):
        group["dict"]["params"] = labels
    return {"framework": "torch", "kind": _kind(optimizer), "slots": slots, "extra": extra}


def _kind(optimizer: Any) -> str:
    name = type(optimizer).__name__
    return f"{name}({optimizer.kind})" if hasattr(optimizer, "slots") or hasattr(optimizer, "own_slots") else name


def _members(optimizer: Any, places: list[tuple[Tensor, Place]]) -> list[list[str]]:
    labels = {id(parameter): place.label for parameter, place in places}
    return [sorted(labels[id(parameter)] for parameter in group["params"]) for group in optimizer.param_groups]


def restore_optimizer(optimizer: Any, content: dict[str, Any], restoration: Restoration, path: str) -> Later:
    """A fresh optimizer has no state, so the checkpoint says what there is, and the parameters where it goes."""
    places = _places(optimizer, restoration.current)
    tensors = restoration.manifest.tensors
    current = optimizer.state_dict()
    slots = content["slots"]
    groups = current["param_groups"]
    stacks = [Stack(**stack) for stack in current.get("stacks", ())]
    if content["framework"] == "torch":
        if content["kind"] != _kind(optimizer):
            return restoration.differs(f"{path} was {content['kind']} and is {_kind(optimizer)}")
        extra = restoration.plan(content["extra"], None, f"{path}%extra")
        members = [group["dict"]["params"] for group in content["extra"]["dict"]["param_groups"]]
        pairs: Any = zip_longest(members, _members(optimizer, places), fillvalue=())
        for number, (then, now) in enumerate(pairs):
            if then != now:
                return restoration.differs(
                    f"group {number} of {path} differs in {min({*then} ^ {*now}, default='size')}"
                )
    else:
        inner = getattr(optimizer, "inner", optimizer)
        keys = next((keys for kind, keys in _CROSSING.items() if isinstance(inner, kind)), ())
        keys = tuple(dict(inner.moments)) if isinstance(inner, ElementwiseAdamW) else getattr(inner, "slots", keys)
        is_counted = bool(keys) and not isinstance(inner, torch.optim.SGD)
        own_slots = {_NEUTRAL.get(key, key): key for key in (*keys, *getattr(optimizer, "own_slots", ()))}
        if own_slots.keys() != slots.keys() and (slots or not isinstance(inner, torch.optim.SGD)):
            return restoration.differs(f"{_kind(optimizer)} cannot take over the state that {path} had in JAX")
        slots = own_slots
        extra = partial(dict, param_groups=groups)
        if is_counted or hasattr(inner, "slots"):
            step = float(restoration.saved.read(child(path, "step")))
            extra = partial(extra, state={place.label: {"step": torch.tensor(step)} for _, place in places})
    filled = [restoration.array(stack.place(path), stack.value) for stack in stacks]
    values = [
        {
            key: restoration.array(slot, parameter, any_dtype=True)
            for name, key in slots.items()
            if (slot := _slot(path, name, place)).label in tensors
        }
        for parameter, place in places
    ]
    restoration.check_all_taken(f"{path}/", but=child(path, "step").__eq__)

    def load() -> Any:
        state = extra()
        others = state.get("state", {})
        state["state"] = {}
        for number, ((parameter, place), own) in enumerate(zip(places, values, strict=True)):
            if held := others.get(place.label, {}) | {key: _like(parameter, value()[0]) for key, value in own.items()}:
                state["state"][number] = held
        state["param_groups"] = [now | _options(then) for now, then in zip(groups, state["param_groups"], strict=True)]
        if stacks:
            state["stacks"] = [
                {"value": _like(stack.value, value()[0]), "names": stack.names}
                for stack, value in zip(stacks, filled, strict=True)
            ]
        optimizer.load_state_dict(state)
        return optimizer

    return load


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


@torch.no_grad()
def _like(parameter: Tensor, share: Any) -> Tensor:
    value = from_numpy(share, torch.device("cpu"))
    if parameter.is_cpu and parameter.is_contiguous() and not is_sharded(parameter):
        return value
    local(whole := torch.empty_like(parameter, dtype=value.dtype, requires_grad=False)).copy_(value)
    return whole
