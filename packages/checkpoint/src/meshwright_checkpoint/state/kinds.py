"""Classifies the parts of a state as containers, stateful objects, models or optimizers, and takes them apart."""

import copy
import random
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from meshwright import QuantizedArray, Record, StateMap, UsageError
from meshwright.arrays import Array
from meshwright.modules import Base
from meshwright.modules.holders import Holders
from meshwright.trees import dynamic_fields
from meshwright_checkpoint.state import backends_in_use
from meshwright_checkpoint.state.codes import Meaning

if TYPE_CHECKING:
    from meshwright_checkpoint.state.capture import Snapshot
    from meshwright_checkpoint.state.read_plan import Deferred
    from meshwright_checkpoint.state.restoration import Restoration

__all__ = ["Holder", "Model", "generators", "kind_of"]


@dataclass(frozen=True)
class Branch:
    """A container, such as a dict, a list or a dataclass.

    Attributes:
        tag: The tag of its node: "dict", "list", "tuple" or "set".
        children: Its items, by key or position.
        rebuild: Takes new children, and gives the container with those.
        mutable: Whether `rebuild` changes the container in place, and does not make a new one.
    """

    tag: str
    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]
    mutable: bool


@dataclass(frozen=True)
class Holder:
    """A stateful object, such as a scheduler or a random generator, whose state has a getter and a setter.

    Attributes:
        get: Gives the state, as `state_dict` does.
        set: Takes a state, as `load_state_dict` does.
        fixed: Whether the current state must have the same structure as the checkpoint's.
        per_process: Whether each process saves its own.
    """

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    fixed: bool = False
    per_process: bool = False


@dataclass(frozen=True)
class Model:
    """A model of either framework, as a checkpoint sees it.

    Attributes:
        framework: `"torch"` or `"jax"`.
        arrays: Its parameters and buffers, by path. Tied ones appear once.
        trains: For each parameter's path, whether it is trainable.
        optional: The paths of the arrays that the other framework lacks, such as NNX's random streams.
        extra: The rest of its state, which is not arrays.
        base: The frozen base under its adapter, if it has one.
        layout: Gives the map from its arrays to the checkpoint's tensors.
        load: Takes restored `arrays` and `extra`, and puts them into the model.
        meanings: Gives the quantization format of each quantized layer, by the path of its codes.
        digests: Hashes all elements of some arrays. Its second argument forbids waiting for the device's queue.
        sample: For arrays that can change in place unseen, copies a few elements without waiting. It gives a
            function that tells whether those are unchanged, whose argument forbids waiting for the device's queue.
        holders: By path, the processes that have an array, where a pipeline's other stages do not.
    """

    framework: str
    arrays: dict[str, Array]
    trains: dict[str, bool]
    optional: frozenset[str]
    extra: dict[str, Any]
    base: Base | None
    layout: Callable[[], StateMap]
    load: Callable[[dict[str, Array], dict[str, Any]], None]
    meanings: Callable[[], dict[str, Meaning]]
    digests: Callable[[dict[str, Array], bool], dict[str, int]]
    sample: Callable[[list[Array]], Callable[[bool], bool]] = lambda arrays: lambda bypass_queue: True
    holders: Mapping[str, Holders] = field(default_factory=dict)


@dataclass(frozen=True)
class Optimizer:
    """An optimizer, as its framework's two functions for it.

    Attributes:
        capture: Takes the optimizer, a snapshot and the path. The result gives the content of its node.
        restore: Takes the optimizer, that content, a restoration and the path. The result gives the restored optimizer.
    """

    capture: "Callable[[Any, Snapshot, str], Deferred]"
    restore: "Callable[[Any, dict[str, Any], Restoration, str], Deferred]"


Kind = Branch | Holder | Model | Optimizer


def kind_of(x: Any) -> Kind | None:
    """Classify a part of a state: as a container, a `Holder`, a `Model` or an optimizer.

    Args:
        x: Any object.

    Returns:
        None for a leaf, such as a number, and for an object that a checkpoint cannot hold.

    >>> isinstance(kind_of(random.Random()), Holder), kind_of(1.5)
    (True, None)
    """
    if x is None or isinstance(x, str | bytes | int | float):
        return None
    if type(x) in (dict, list):
        return _as_container(x)
    if isinstance(x, QuantizedArray):
        return _as_quantized(x)
    for backend in backends_in_use():
        if (kind := backend.kind_of(x)) is not None:
            return kind
    if isinstance(x, type):
        return None
    if callable(getattr(x, "state_dict", None)) and callable(getattr(x, "load_state_dict", None)):
        return Holder(x.state_dict, x.load_state_dict)
    return _as_generator(x) or _as_container(x) or _as_pytree(x) or _as_dataclass(x)


def _as_quantized(x: QuantizedArray) -> Branch:
    children = {"codes": x.codes, "scales": x.scales, "scale_table": x.scale_table}
    if x.extras:
        children["extras"] = dict(x.extras)
    return Branch("dict", children, lambda new: replace(x, **new), mutable=False)


def check_mutable(state: Any) -> None:
    """Refuse a state that a restore could not fill in place."""
    kind = kind_of(state)
    if kind is None or (isinstance(kind, Branch) and not kind.mutable):
        raise UsageError(f"A {type(state).__name__} cannot be changed in place. Put it into a dict.")


def generators() -> dict[str, Holder]:
    """The process's global random generators, by name: Python's, NumPy's, and those of the frameworks in use."""
    holders = {"python": _python_generator(random), "numpy": _legacy_numpy_generator(np.random)}
    for backend in backends_in_use():
        holders |= backend.generators()
    return holders


def _as_container(x: Any) -> Branch | None:
    if isinstance(x, MutableMapping):
        return Branch("dict", dict(x.items()), partial(_refill_mapping, x), mutable=True)
    if isinstance(x, Mapping):
        return Branch("dict", dict(x.items()), type(x), mutable=False)
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return Branch("dict", dict(zip(x._fields, x, strict=True)), lambda new: type(x)(**new), mutable=False)
    if isinstance(x, tuple):
        return Branch("tuple", dict(enumerate(x)), lambda new: type(x)(new.values()), mutable=False)
    if isinstance(x, list | deque | set):
        tag = "set" if isinstance(x, set) else "list"
        return Branch(tag, dict(enumerate(x)), partial(_refill_collection, x), mutable=True)
    return None


def _refill_mapping(mapping: MutableMapping[Any, Any], children: dict[Any, Any]) -> Any:
    if list(mapping) != list(children):
        mapping.clear()
    for key, value in children.items():  # A Counter's `update` would add.
        mapping[key] = value
    return mapping


def _refill_collection(collection: list[Any] | deque[Any] | set[Any], children: dict[Any, Any]) -> Any:
    collection.clear()
    if isinstance(collection, set):
        collection.update(children.values())
    else:
        collection.extend(children.values())
    return collection


def _as_pytree(x: Any) -> Branch | None:
    if isinstance(x, Record):  # It is saved as a dataclass, so that both frameworks agree.
        return None
    for backend in backends_in_use():
        if (branch := backend.pytree(x)) is not None:
            return branch
    return None


def _as_dataclass(x: Any) -> Branch | None:
    if not is_dataclass(x):
        return None
    mutable = not x.__dataclass_params__.frozen  # type: ignore[union-attr]

    def rebuild(children: dict[Any, Any]) -> Any:
        record = x if mutable else copy.copy(x)
        for name, value in children.items():
            object.__setattr__(record, name, value)
        return record

    return Branch("dict", {name: getattr(x, name) for name in dynamic_fields(x)}, rebuild, mutable)


def _as_generator(x: Any) -> Holder | None:
    if isinstance(x, random.Random):
        return _python_generator(x)
    if isinstance(x, np.random.RandomState):
        return _legacy_numpy_generator(x)
    if isinstance(x, np.random.Generator):
        bit_generator = x.bit_generator
        return Holder(lambda: bit_generator.state, partial(setattr, bit_generator, "state"), per_process=True)
    return None


def _legacy_numpy_generator(generator: Any) -> Holder:
    return Holder(lambda: generator.get_state(legacy=False), generator.set_state, per_process=True)


def _python_generator(generator: Any) -> Holder:
    def get_state() -> Any:
        version, words, next_gaussian = generator.getstate()
        return version, np.uint32(words), next_gaussian

    def set_state(state: Any) -> None:
        version, words, next_gaussian = state
        generator.setstate((version, tuple(words.tolist()), next_gaussian))

    return Holder(get_state, set_state, per_process=True)
