"""Sends a transformers model's rotary embedding to the op, where the two agree on what the model itself passes.

The embedding is a function of the model's file, and no module. So a module gets a copy of its `forward` in which
that name means ours, and nothing changes for any other model.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from meshwright import ops
from meshwright.modules.torch import wrap_forward
from meshwright_layers.models.torch.proxy import is_close

_NAME = "apply_rotary_pos_emb"
_COPIES: dict[tuple[type, str | None], Callable[..., Any]] = {}


def install(module: nn.Module, kernel: str | None) -> None:
    _copy_for(type(module), kernel)
    wrap_forward(module, partial(_forward, kernel), innermost=True)


@contextmanager
def watching(twin: nn.Module) -> Iterator[list[str]]:
    """What it gives is filled when it ends, with the modules for which the two agreed in the forward pass inside."""
    modules = {path: it for path, it in twin.named_modules() if "forward" not in vars(it) and _theirs(type(it))}
    agreements: dict[str, list[bool]] = {path: [] for path in modules}
    found: list[str] = []

    def both(path: str, theirs: Any, *args: Any, **kwargs: Any) -> Any:
        wanted = theirs(*args, **kwargs)
        try:
            agreements[path] += [
                is_close(*pair, 1e-6) for pair in zip(_turn("reference", *args, **kwargs), wanted, strict=True)
            ]
        except Exception:  # It takes other arguments.
            agreements[path].append(False)
        return wanted

    for path, module in modules.items():
        module.forward = partial(_rebound(type(module).forward, partial(both, path, _theirs(type(module)))), module)
    try:
        yield found
    finally:
        for module in modules.values():
            del module.forward
    found += [path for path, each in agreements.items() if each and all(each)]


def forget_longer_rows(rotary: Any, args: Any) -> None:
    """transformers' dynamic rotary embedding keeps the frequencies of the longest row that it has seen."""
    rotary.max_seq_len_cached = rotary.original_max_seq_len
    rotary.inv_freq = rotary.original_inv_freq


def _turn(kernel: str | None, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Heads come before tokens, and the tables hold each angle twice."""
    cos = cos[..., : cos.shape[-1] // 2]
    sin = sin[..., : sin.shape[-1] // 2]
    return (
        ops.rotary(q.transpose(1, 2), cos, sin, implementation=kernel).transpose(1, 2),
        ops.rotary(k.transpose(1, 2), cos, sin, implementation=kernel).transpose(1, 2),
    )


def _forward(kernel: str | None, module: nn.Module, former: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _copy_for(type(module), kernel)(module, *args, **kwargs)


def _copy_for(kind: Any, kernel: str | None) -> Callable[..., Any]:
    if (kind, kernel) not in _COPIES:
        _COPIES[kind, kernel] = _rebound(kind.forward, partial(_turn, kernel))
    return _COPIES[kind, kernel]


def _theirs(kind: Any) -> Any:
    function = inspect.unwrap(kind.forward)
    is_plain = isinstance(kind.forward, FunctionType) and isinstance(function, FunctionType)
    return function.__globals__.get(_NAME) if is_plain and _NAME in function.__code__.co_names else None


def _rebound(function: Any, turn: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator holds the function that it wraps in a cell."""
    names = function.__globals__
    cells = function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        # With the module's name among them, torch.compile would look the others up in the module.
        names = {key: value for key, value in names.items() if key != "__name__"} | {_NAME: turn}
    else:
        cells = cells and tuple(CellType(_rebound(inner, turn)) if it == CellType(inner) else it for it in cells)
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
