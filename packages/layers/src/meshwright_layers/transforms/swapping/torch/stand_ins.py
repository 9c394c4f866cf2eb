"""Replaces functions of a transformers model's file by ops, where the two agree on what the model passes.

Such a function is no module, and all models of a family share it. So a module that calls it gets a copy of its
`forward` in which that name means ours, and nothing changes for any other model.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from meshwright.errors import summary
from meshwright.modules.keys import Key
from meshwright.modules.torch import wrap_forward
from meshwright_layers.models.torch.proxy import is_close

# A function's name, what replaces it, and the kernel.
_Replacement = tuple[str, Callable[..., Any], str | None]

_REPLACEMENTS = Key[tuple[_Replacement, ...]]("replacements")
# By the module's class and its replacements.
_PATCHED_FORWARDS: dict[tuple[type, tuple[_Replacement, ...]], Callable[..., Any]] = {}


class StandIn(NamedTuple):
    """An op in the place of a function.

    Attributes:
        name: What transformers' files call the function.
        op: The op's name.
        function: It takes a kernel's name, and then the original's arguments. Where it returns `NotImplemented`, the
            original serves the call.
        probed_kernel: The kernel with which a proxy model runs it.
        tolerance: The relative error that rounding explains.
    """

    name: str
    op: str
    function: Callable[..., Any]
    probed_kernel: str = "reference"
    tolerance: float = 1e-6

    def install(self, module: nn.Module, kernel: str | None) -> None:
        replace_function(module, self.name, self.function, kernel)


class Verdict(NamedTuple):
    """Whether a stand-in can serve the module at a path. `obstacle` says why not, and is None if it can."""

    path: str
    stand_in: StandIn
    obstacle: str | None


def replace_function(module: nn.Module, name: str, function: Callable[..., Any], kernel: str | None = None) -> None:
    """Make a name in the module's `forward` mean a function that is called as a `StandIn`'s."""
    earlier = _REPLACEMENTS.own(module) or ()
    _REPLACEMENTS.set(module, (*earlier, (name, function, kernel)))
    _patched_forward(module)  # Made now, so that a call only looks it up.
    if not earlier:
        wrap_forward(module, _forward, innermost=True)


def replaced_names(module: nn.Module) -> list[str]:
    return [name for name, _, _ in _REPLACEMENTS.own(module) or ()]


def callers_of(model: nn.Module, name: str) -> dict[str, nn.Module]:
    """By path, the modules whose `forward` is their class's, and calls a function of this name."""
    return {
        path: module
        for path, module in model.named_modules()
        if "forward" not in vars(module) and _function_called(type(module), name)
    }


@contextmanager
def watching(proxy: nn.Module, candidates: Sequence[StandIn]) -> Iterator[list[Verdict]]:
    """Watch the forward pass inside. On exit, the list has a verdict for each function that a module has called.

    Of several candidates for one name, it is that of the first to match in every call.
    """
    # By a module's path and a function's name, each candidate's obstacle so far.
    obstacles: dict[tuple[str, str], dict[StandIn, str | None]] = {}
    verdicts: list[Verdict] = []

    def call_and_compare(path: str, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        wanted = original(*args, **kwargs)
        so_far = obstacles.setdefault((path, name), {each: None for each in candidates if each.name == name})
        for stand_in, obstacle in so_far.items():
            so_far[stand_in] = obstacle or _obstacle(stand_in, wanted, args, kwargs)
        return wanted

    watched: dict[nn.Module, dict[str, Callable[..., Any]]] = defaultdict(dict)
    for name in {each.name for each in candidates}:
        for path, module in callers_of(proxy, name).items():
            watched[module][name] = partial(call_and_compare, path, name, _function_called(type(module), name))
    for module, functions in watched.items():
        module.forward = partial(_with_globals(type(module).forward, functions), module)
    try:
        yield verdicts
    finally:
        for module in watched:
            del module.forward
    for (path, _), by_stand_in in obstacles.items():
        found = [Verdict(path, stand_in, obstacle) for stand_in, obstacle in by_stand_in.items()]
        verdicts.append(next((verdict for verdict in found if verdict.obstacle is None), found[0]))


def _obstacle(stand_in: StandIn, wanted: Any, args: Any, kwargs: Any) -> str | None:
    try:
        got = stand_in.function(stand_in.probed_kernel, *args, **kwargs)
        if got is NotImplemented:
            return f"its {stand_in.name} is given arguments that the {stand_in.op} op does not have"
        pairs = list(zip(_as_tuple(got), _as_tuple(wanted), strict=True))
    except Exception as error:
        return f"its {stand_in.name} fails as the {stand_in.op} op ({summary(error)})"
    if all(ours is None if theirs is None else is_close(ours, theirs, stand_in.tolerance) for ours, theirs in pairs):
        return None
    return f"its {stand_in.name} does not compute the {stand_in.op} op"


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _forward(module: nn.Module, original_forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _patched_forward(module)(module, *args, **kwargs)


def _patched_forward(module: nn.Module) -> Callable[..., Any]:
    cls = type(module)
    replacements = _REPLACEMENTS.of(module)
    if (cls, replacements) not in _PATCHED_FORWARDS:
        functions = {
            name: partial(_call_or_fall_back, function, kernel, _function_called(cls, name))
            for name, function, kernel in replacements
        }
        _PATCHED_FORWARDS[cls, replacements] = _with_globals(cls.forward, functions)
    return _PATCHED_FORWARDS[cls, replacements]


def _call_or_fall_back(function: Any, kernel: str | None, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = function(kernel, *args, **kwargs)
    return original(*args, **kwargs) if result is NotImplemented else result


def _function_called(cls: Any, name: str) -> Any:
    """The global of this name that the class's forward uses, if it uses one."""
    forward = inspect.unwrap(cls.forward)
    is_plain_function = isinstance(cls.forward, FunctionType) and isinstance(forward, FunctionType)
    if not is_plain_function or name not in forward.__code__.co_names:
        return None
    return forward.__globals__.get(name)


def _with_globals(function: Any, replacements: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """A copy of the function, in which these names mean the replacements."""
    global_names = function.__globals__
    cells = function.__closure__
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        # With the module's name among them, torch.compile would look the others up in the module.
        global_names = {name: value for name, value in global_names.items() if name != "__name__"}
        global_names |= replacements
    elif cells:  # A decorator holds the function that it wraps in a cell.
        cells = tuple(
            CellType(_with_globals(wrapped, replacements)) if cell == CellType(wrapped) else cell for cell in cells
        )
    copy = FunctionType(function.__code__, global_names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
