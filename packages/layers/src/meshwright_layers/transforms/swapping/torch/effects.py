"""Shows from its bytecode that a module's forward has no side effects, and finds the attributes that it depends on.

A probe sees one path through the code, and only its result. So the code is read too. It may use torch, math, the
module's own attributes, and other functions that keep to the same rules. Any attribute that it names is taken to be
read from every object that it can reach.
"""

import builtins
import dis
import inspect
import itertools
import re
import sys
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

_CONSTANT_TYPES = bool, int, float, str, type(None), torch.dtype
_LIBRARIES = "torch", "math"
_PURE_BUILTINS = {
    *("abs", "bool", "float", "int", "isinstance", "len", "list"),
    *("max", "min", "range", "super", "tuple", "zip"),
}
_EFFECT_OPCODES = re.compile(r"(STORE|DELETE)_(ATTR|SUBSCR|SLICE|GLOBAL)|RAISE_VARARGS|IMPORT_NAME")
_ATTRIBUTE_OPCODES = re.compile("LOAD_(SUPER_)?(ATTR|METHOD)")
# What torch offers beside arithmetic: changes in place, hooks, random numbers, files and other processes.
_IMPURE_NAMES = re.compile(r".*_|register_.*|retain_grad|backward|autograd|grad|data|rand.*|.*seed|save|distributed")
# Names through which a branch could depend on the input.
_INPUT_PROPERTIES = {
    *("shape", "size", "ndim", "dim", "numel", "len"),
    *("item", "any", "all", "requires_grad", "is_grad_enabled"),
}
_MISSING = object()


class EffectError(Exception):
    """The forward may do more than compute its result. The message says what."""


@dataclass(frozen=True)
class Assumptions:
    """What a probe took for granted, by the paths of attributes from the module.

    Attributes:
        types: The class of each object that the forward reaches. Parents come before their children.
        constants: The plain values that it reads.
        functions: The functions that it holds as attributes.
        layers: Its linear layers, which may be replaced, but must have no hooks.
    """

    types: tuple[tuple[_Path, type], ...]
    constants: tuple[tuple[_Path, Any], ...]
    functions: tuple[tuple[_Path, Any], ...]
    layers: tuple[_Path, ...]

    def hold(self, module: nn.Module) -> bool:
        """Whether all is as it was, and no hook waits for a call that a swap would skip."""
        for path, probed_type in self.types:
            current = _attribute_at(module, path)
            if type(current) is not probed_type:
                return False
            if isinstance(current, nn.Module) and (has_hooks(current) or "forward" in vars(current)):
                return False
        for path, probed_value in self.constants:
            current = _attribute_at(module, path)
            if isinstance(current, Tensor) or current != probed_value:
                return False
        for path, probed_function in self.functions:
            if not _is_same_function(_attribute_at(module, path), probed_function):
                return False
        return not any(has_hooks(_attribute_at(module, path)) for path in self.layers)


def assumptions_of(module: nn.Module) -> Assumptions:
    """What the module's forward depends on. Raises `EffectError` unless its result is its only effect."""
    reader = _Reader(module)
    while unread := reader.unread():
        for path, name in unread:
            reader.read(path, name)
    return Assumptions(tuple(reader.types), tuple(reader.constants), tuple(reader.functions), tuple(reader.layers))


def _attribute_at(owner: Any, path: _Path) -> Any:
    for name in path:
        owner = getattr(owner, name, None)
    return owner


def _is_same_function(current: Any, probed: Any) -> bool:
    if isinstance(probed, MethodType):
        return isinstance(current, MethodType) and current.__func__ is probed.__func__
    if isinstance(probed, partial):  # A compiler cannot compare their identities.
        return isinstance(current, partial) and current.func is probed.func and current.keywords == probed.keywords
    return current is probed


class _Reader:
    """Reads each attribute name that the code uses from each object that it reaches, until neither set grows."""

    def __init__(self, module: nn.Module) -> None:
        self.types: list[tuple[_Path, type]] = []
        self.constants: list[tuple[_Path, Any]] = []
        self.functions: list[tuple[_Path, Any]] = []
        self.layers: list[_Path] = []
        self._objects: dict[_Path, Any] = {(): module}
        self._names = {"forward"}
        self._seen_attributes: set[tuple[_Path, str]] = set()
        self._seen_functions: set[FunctionType] = set()

    def unread(self) -> list[tuple[_Path, str]]:
        attributes = itertools.product(self._objects, sorted(self._names))
        return [attribute for attribute in attributes if attribute not in self._seen_attributes]

    def read(self, path: _Path, name: str) -> None:
        self._seen_attributes.add((path, name))
        owner = self._objects[path]
        # The probe tries both modes, and such names as `to` and `float` are meant for tensors.
        if name == "training" or (hasattr(nn.Module, name) and hasattr(Tensor, name)):
            return
        if name != "forward" and isinstance(owner, nn.Module) and hasattr(nn.Module, name):
            raise EffectError(f"calls {name}")
        for cls in type(owner).__mro__:  # `super` reaches them all.
            member = vars(cls).get(name)
            if cls is not nn.Module and isinstance(member, FunctionType | property):
                self._visit_function(member.fget if isinstance(member, property) else member)
        value = getattr(owner, name, _MISSING)
        if name == "forward" and name in getattr(owner, "__dict__", ()):
            raise EffectError("calls a module whose forward was replaced")
        if name != "forward" and value is not _MISSING:
            self._visit_attribute((*path, name), value)

    def _visit_attribute(self, path: _Path, value: Any) -> None:
        if _is_constant(value):
            self.constants.append((path, value))
        elif isinstance(value, nn.Module) and layout_of(value):
            self.layers.append(path)
        elif isinstance(value, FunctionType | BuiltinFunctionType | MethodType | partial):
            self.functions.append((path, value))
            self._visit_callable(".".join(path), value)
        elif not isinstance(value, nn.Parameter):
            self._visit_object(path, value)

    def _visit_object(self, path: _Path, value: Any) -> None:
        is_container = isinstance(value, Tensor | list | dict | set | nn.ModuleList | nn.ModuleDict)
        is_other_callable = callable(value) and not isinstance(value, nn.Module)
        if is_container or is_other_callable or not hasattr(value, "__dict__"):
            raise EffectError(f"uses {'.'.join(path)}, which can change")
        if self._has_reached(value):
            return
        self.types.append((path, type(value)))
        self._objects[path] = value
        if isinstance(value, nn.Sequential):
            self._names.update(name for name, _ in value.named_children())

    def _visit_callable(self, label: str, value: Any) -> None:
        if isinstance(value, partial) and _is_constant((*value.args, *value.keywords.values())):
            self._visit_callable(label, value.func)
        elif isinstance(value, MethodType) and self._has_reached(value.__self__):
            self._visit_function(value.__func__)
        elif _is_pure_library_name(value) or _is_table_of_activations(value):
            return
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        else:
            raise EffectError(f"uses {label}, which is outside the module")

    def _visit_function(self, function: Any) -> None:
        if function in self._seen_functions:
            return
        self._seen_functions.add(function)
        attribute_names, global_names = _names_in(function.__code__)
        self._names |= attribute_names
        outside_values = _outside_values(function, global_names)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not _is_constant(defaults):
            raise EffectError("has a default argument that can change")
        for name, value in outside_values.items():
            self._visit_callable(name, value)

    def _has_reached(self, value: Any) -> bool:
        return any(value is reached for reached in self._objects.values())


def _outside_values(function: Any, global_names: frozenset[str]) -> dict[str, Any]:
    """What a function reads from its closure, its module and the builtins, but for the pure builtins."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    values = {name: cell.cell_contents for name, cell in cells if name != "__class__"}
    for name in global_names:
        if name in function.__globals__:
            values[name] = function.__globals__[name]
        elif name not in _PURE_BUILTINS:
            values[name] = getattr(builtins, name, None)
    return values


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANT_TYPES)


def _is_pure_library_name(value: Any) -> bool:
    if isinstance(value, ModuleType):
        dotted_name = value.__name__
    elif inspect.isroutine(value) or isinstance(value, type):
        dotted_name = f"{value.__module__}.{value.__name__}"
    else:
        return False
    library, *names = dotted_name.split(".")
    return library in _LIBRARIES and not any(map(_IMPURE_NAMES.fullmatch, names))


def _is_table_of_activations(value: Any) -> bool:
    """transformers' `ACT2FN`, in which a forward may look up the name that the module holds."""
    return value is getattr(sys.modules.get("transformers.activations"), "ACT2FN", _MISSING)


@cache
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes and the globals that the code reads. Raises `EffectError` if it may do more than compute."""
    instructions = list(_instructions(code))
    for instruction in instructions:
        target = instruction.argval
        sets_outer_variable = instruction.opname == "STORE_DEREF" and target in code.co_freevars
        if sets_outer_variable or _EFFECT_OPCODES.fullmatch(instruction.opname):
            raise EffectError(f"sets {target}" if isinstance(target, str) else "stores a value, or raises")
    attribute_names = frozenset(load.argval for load in instructions if _ATTRIBUTE_OPCODES.fullmatch(load.opname))
    global_names = frozenset(load.argval for load in instructions if load.opname == "LOAD_GLOBAL")
    if impure := sorted(filter(_IMPURE_NAMES.fullmatch, attribute_names)):
        raise EffectError(f"uses {impure[0]}")
    has_branch = any("_IF_" in instruction.opname for instruction in instructions)
    if has_branch and _INPUT_PROPERTIES & (attribute_names | global_names):
        raise EffectError("may take another branch for another input")
    return attribute_names, global_names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the code, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
