"""Shows that a module's forward only computes its result, and finds the attributes on which that depends.

A probe sees one path through the code, and only its result. So the code is read too. It may use torch, math, the
module's own attributes, and other functions that keep to the same rules. Any attribute that it names is taken to be
read from every object that it can reach.
"""

import builtins
import dis
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.modules import layout_of
from meshwright.modules.torch import has_hooks

_Path = tuple[str, ...]

_CONSTANTS = bool, int, float, str, type(None), torch.dtype
_LIBRARIES = "torch", "math"
_PURE = {"abs", "bool", "float", "int", "isinstance", "len", "list", "max", "min", "range", "super", "tuple", "zip"}
_ACTIONS = re.compile(r"(STORE|DELETE)_(ATTR|SUBSCR|SLICE|GLOBAL)|RAISE_VARARGS|IMPORT_NAME")
# What torch offers beside arithmetic: changes in place, hooks, random numbers, files and other processes.
_IMPURE = re.compile(r".*_|register_.*|retain_grad|backward|autograd|grad|data|rand.*|.*seed|save|distributed")
_MEASURES = {"shape", "size", "ndim", "dim", "numel", "len", "item", "any", "all", "requires_grad", "is_grad_enabled"}
_MISSING = object()


class EffectError(Exception):
    """The forward may do more than compute its result. The message says what."""


@dataclass(frozen=True)
class Premises:
    """What a probe took for granted, by the paths of attributes from the module. Parents come before their children."""

    kinds: tuple[tuple[_Path, type], ...]
    constants: tuple[tuple[_Path, Any], ...]
    functions: tuple[tuple[_Path, Any], ...]
    layers: tuple[_Path, ...]

    def hold(self, module: nn.Module) -> bool:
        """Whether all is as it was, and no hook waits for a call that a swap would skip."""
        for path, kind in self.kinds:
            part = _at(module, path)
            if type(part) is not kind or (isinstance(part, nn.Module) and (has_hooks(part) or "forward" in vars(part))):
                return False
        for path, value in self.constants:
            now = _at(module, path)
            if isinstance(now, Tensor) or now != value:
                return False
        for path, function in self.functions:
            if not _is_same(_at(module, path), function):
                return False
        return not any(has_hooks(_at(module, path)) for path in self.layers)


def premises_of(module: nn.Module) -> Premises:
    """Raises `EffectError` unless the forward has no other effect than its result."""
    reader = _Reader(module)
    while unread := reader.unread():
        for path, name in unread:
            reader.read(path, name)
    return Premises(tuple(reader.kinds), tuple(reader.constants), tuple(reader.functions), tuple(reader.layers))


def _at(owner: Any, path: _Path) -> Any:
    for name in path:
        owner = getattr(owner, name, None)
    return owner


def _is_same(now: Any, then: Any) -> bool:
    if isinstance(then, MethodType):
        return isinstance(now, MethodType) and now.__func__ is then.__func__
    if isinstance(then, partial):  # A compiler cannot compare their identities.
        return isinstance(now, partial) and now.func is then.func and now.keywords == then.keywords
    return now is then


class _Reader:
    def __init__(self, module: nn.Module) -> None:
        self.kinds: list[tuple[_Path, type]] = []
        self.constants: list[tuple[_Path, Any]] = []
        self.functions: list[tuple[_Path, Any]] = []
        self.layers: list[_Path] = []
        self._owners: dict[_Path, Any] = {(): module}
        self._names = {"forward"}
        self._read: set[tuple[_Path, str]] = set()
        self._functions: set[FunctionType] = set()

    def unread(self) -> list[tuple[_Path, str]]:
        return [(path, name) for path in self._owners for name in sorted(self._names) if (path, name) not in self._read]

    def read(self, path: _Path, name: str) -> None:
        self._read.add((path, name))
        owner = self._owners[path]
        # The probe tries both modes, and such names as `to` and `float` are meant for tensors.
        if name == "training" or (hasattr(nn.Module, name) and hasattr(Tensor, name)):
            return
        if name != "forward" and isinstance(owner, nn.Module) and hasattr(nn.Module, name):
            raise EffectError(f"calls {name}")
        for kind in type(owner).__mro__:  # `super` reaches them all.
            member = vars(kind).get(name)
            if kind is not nn.Module and isinstance(member, FunctionType | property):
                self._code_of(member.fget if isinstance(member, property) else member)
        value = getattr(owner, name, _MISSING)
        if name == "forward" and name in getattr(owner, "__dict__", ()):
            raise EffectError("calls a module whose forward was replaced")
        if name != "forward" and value is not _MISSING:
            self._attribute((*path, name), value)

    def _attribute(self, path: _Path, value: Any) -> None:
        if _is_constant(value):
            self.constants.append((path, value))
        elif isinstance(value, nn.Module) and layout_of(value):
            self.layers.append(path)
        elif isinstance(value, FunctionType | BuiltinFunctionType | MethodType | partial):
            self.functions.append((path, value))
            self._callable(".".join(path), value)
        elif not isinstance(value, nn.Parameter):
            self._object(path, value)

    def _object(self, path: _Path, value: Any) -> None:
        is_container = isinstance(value, Tensor | list | dict | set | nn.ModuleList | nn.ModuleDict)
        if is_container or not hasattr(value, "__dict__") or (callable(value) and not isinstance(value, nn.Module)):
            raise EffectError(f"uses {'.'.join(path)}, which can change")
        if any(value is owner for owner in self._owners.values()):
            return
        self.kinds.append((path, type(value)))
        self._owners[path] = value
        if isinstance(value, nn.Sequential):
            self._names.update(name for name, _ in value.named_children())

    def _callable(self, label: str, value: Any) -> None:
        if isinstance(value, partial) and _is_constant((*value.args, *value.keywords.values())):
            self._callable(label, value.func)
        elif isinstance(value, MethodType) and any(value.__self__ is owner for owner in self._owners.values()):
            self._code_of(value.__func__)
        elif _is_from_library(value):
            return
        elif isinstance(value, FunctionType):
            self._code_of(value)
        else:
            raise EffectError(f"uses {label}, which is outside the module")

    def _code_of(self, function: Any) -> None:
        if function in self._functions:
            return
        self._functions.add(function)
        attributes, outer_names = _names_in(function.__code__)
        self._names |= attributes
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        outside = {name: cell.cell_contents for name, cell in cells.items() if name != "__class__"}
        for name in outer_names:
            if name in function.__globals__ or name not in _PURE:
                outside[name] = function.__globals__.get(name, getattr(builtins, name, None))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not _is_constant(defaults):
            raise EffectError("has a default argument that can change")
        for name, value in outside.items():
            self._callable(name, value)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


def _is_from_library(value: Any) -> bool:
    if isinstance(value, ModuleType):
        home = value.__name__
    elif inspect.isroutine(value) or isinstance(value, type):
        home = f"{value.__module__}.{value.__name__}"
    else:
        return False
    library, *names = home.split(".")
    return library in _LIBRARIES and not any(map(_IMPURE.fullmatch, names))


@cache
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes and the globals that it reads."""
    steps = list(_instructions(code))
    for step in steps:
        if _ACTIONS.fullmatch(step.opname) or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            raise EffectError(f"sets {step.argval}" if isinstance(step.argval, str) else "stores a value, or raises")
    attributes = frozenset(step.argval for step in steps if re.fullmatch("LOAD_(SUPER_)?(ATTR|METHOD)", step.opname))
    outer_names = frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    if impure := sorted(filter(_IMPURE.fullmatch, attributes)):
        raise EffectError(f"uses {impure[0]}")
    if _MEASURES & (attributes | outer_names) and any("_IF_" in step.opname for step in steps):
        raise EffectError("may take another branch for another input")
    return attributes, outer_names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
