"""Tells what a part of a state is, and how to take it apart and put it together."""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, is_dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from meshwright import QuantizedArray, Record, StateMap, UsageError
from meshwright.arrays import Array
from meshwright.modules import Base
from meshwright.trees import dynamic_fields
from meshwright_checkpoint.state.codes import Meaning

__all__ = ["Holder", "Model", "generators", "kind_of"]


@dataclass(frozen=True)
class Branch:
    """A container. `rebuild` takes new children, and gives it again if it is `mutable`, or else a new one."""

    tag: str
    children: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]
    mutable: bool


@dataclass(frozen=True)
class Holder:
    """An object whose state is got and set. If that is `fixed`, the state's shape must be the checkpoint's."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    fixed: bool = False
    per_process: bool = False


@dataclass(frozen=True)
class Model:
    """`arrays` has tied ones once. `trains` is for the parameters. The other framework lacks the `optional` ones.

    `digests(arrays, aside)` reads arrays whole. Where they can change in place unseen, `sample(arrays)` copies a few
    of their elements without waiting, and gives a function of `aside` that says whether those are still the same.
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
    sample: Callable[[list[Array]], Callable[[bool], bool]] = lambda arrays: lambda aside: True


@dataclass(frozen=True)
class Optimizer:
    """`half` is the module with its `capture_optimizer` and `restore_optimizer`."""

    half: Any


Kind = Branch | Holder | Model | Optimizer


def halves() -> Iterator[Any]:
    """Of the frameworks that are in use."""
    for framework in ("torch", "jax"):
        if framework in sys.modules:
            name = f"{__package__}.{framework}"
            yield sys.modules.get(name) or import_module(name)


def kind_of(x: Any) -> Kind | None:
    if x is None or isinstance(x, str | bytes | int | float):
        return None
    if type(x) in (dict, list):
        return _container(x)
    if isinstance(x, QuantizedArray):
        parts = {"codes": x.codes, "scales": x.scales, "scale_table": x.scale_table}
        return Branch("dict", parts, lambda children: replace(x, **children), False)
    for half in halves():
        if (found := half.kind_of(x)) is not None:
            kind: Kind = found
            return kind
    if isinstance(x, type):
        return None
    if callable(getattr(x, "state_dict", None)) and callable(getattr(x, "load_state_dict", None)):
        return Holder(x.state_dict, x.load_state_dict)
    return _generator(x) or _container(x) or _record(x)


def check_mutable(state: Any) -> None:
    if (kind := kind_of(state)) is None or (isinstance(kind, Branch) and not kind.mutable):
        raise UsageError(f"A {type(state).__name__} cannot be changed in place. Put it into a dict.")


def generators() -> dict[str, Holder]:
    """The process's global random generators."""
    found = {"python": _python_generator(random), "numpy": _legacy_generator(np.random)}
    return found | {name: holder for half in halves() for name, holder in half.generators().items()}


def _container(x: Any) -> Branch | None:
    def refill(children: dict[Any, Any]) -> Any:
        if isinstance(x, MutableMapping):
            if list(x) != list(children):
                x.clear()
            for key, value in children.items():  # A Counter's update would add.
                x[key] = value
        else:
            x.clear()
            (x.update if isinstance(x, set) else x.extend)(children.values())
        return x

    if isinstance(x, Mapping):
        mutable = isinstance(x, MutableMapping)
        return Branch("dict", dict(x.items()), refill if mutable else type(x), mutable)
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        return Branch("dict", dict(zip(x._fields, x, strict=True)), lambda children: type(x)(**children), False)
    if isinstance(x, tuple):
        return Branch("tuple", dict(enumerate(x)), lambda children: type(x)(children.values()), False)
    if isinstance(x, list | deque | set):
        return Branch("set" if isinstance(x, set) else "list", dict(enumerate(x)), refill, True)
    return None


def _record(x: Any) -> Branch | None:
    """A dataclass, or a class that is registered as a pytree."""
    for half in () if isinstance(x, Record) else halves():
        if (found := half.pytree(x)) is not None:
            branch: Branch = found
            return branch
    if not is_dataclass(x):
        return None
    mutable = not x.__dataclass_params__.frozen  # type: ignore[union-attr]

    def rebuild(children: dict[Any, Any]) -> Any:
        record = x if mutable else copy.copy(x)
        for name, value in children.items():
            object.__setattr__(record, name, value)
        return record

    return Branch("dict", {name: getattr(x, name) for name in dynamic_fields(x)}, rebuild, mutable)


def _generator(x: Any) -> Holder | None:
    if isinstance(x, random.Random):
        return _python_generator(x)
    if isinstance(x, np.random.RandomState):
        return _legacy_generator(x)
    if isinstance(x, np.random.Generator):
        bits = x.bit_generator
        return Holder(lambda: bits.state, lambda state: setattr(bits, "state", state), per_process=True)
    return None


def _legacy_generator(x: Any) -> Holder:
    return Holder(lambda: x.get_state(legacy=False), x.set_state, per_process=True)


def _python_generator(x: Any) -> Holder:
    def get() -> Any:
        version, words, spare = x.getstate()
        return version, np.uint32(words), spare

    return Holder(get, lambda state: x.setstate((state[0], tuple(state[1].tolist()), state[2])), per_process=True)
