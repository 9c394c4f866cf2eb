"""Sends a transformers model's rotary embedding (RoPE) to the op, where the two agree on what the model passes.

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

_FUNCTION_NAME = "apply_rotary_pos_emb"
# By the module's class and the kernel.
_PATCHED_FORWARDS: dict[tuple[type, str | None], Callable[..., Any]] = {}


def install(module: nn.Module, kernel: str | None) -> None:
    _patched_forward(type(module), kernel)  # Made now, so that a call only looks it up.
    wrap_forward(module, partial(_forward, kernel), innermost=True)


@contextmanager
def watching(proxy: nn.Module) -> Iterator[list[str]]:
    """Watch the forward pass inside. On exit, the list has the paths of the modules whose function the op matched."""
    modules = {
        path: module
        for path, module in proxy.named_modules()
        if "forward" not in vars(module) and _rotary_function_of(type(module))
    }
    agreements: dict[str, list[bool]] = {path: [] for path in modules}
    matching_paths: list[str] = []

    def apply_and_compare(path: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        wanted = original(*args, **kwargs)
        try:
            got = _apply_rotary("reference", *args, **kwargs)
            agreements[path] += [is_close(ours, theirs, 1e-6) for ours, theirs in zip(got, wanted, strict=True)]
        except Exception:  # It takes other arguments.
            agreements[path].append(False)
        return wanted

    for path, module in modules.items():
        comparing = partial(apply_and_compare, path, _rotary_function_of(type(module)))
        module.forward = partial(_with_rotary_function(type(module).forward, comparing), module)
    try:
        yield matching_paths
    finally:
        for module in modules.values():
            del module.forward
    matching_paths += [path for path, results in agreements.items() if results and all(results)]


def reset_dynamic_frequencies(rotary: Any, args: Any) -> None:
    """transformers' dynamic rotary embedding would keep the frequencies of the longest sequence that it has seen."""
    rotary.max_seq_len_cached = rotary.original_max_seq_len
    rotary.inv_freq = rotary.original_inv_freq


def _apply_rotary(kernel: str | None, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The op, with transformers' layout: heads come before tokens, and the tables hold each angle twice."""
    cos = cos[..., : cos.shape[-1] // 2]
    sin = sin[..., : sin.shape[-1] // 2]
    return (
        ops.rotary(q.transpose(1, 2), cos, sin, implementation=kernel).transpose(1, 2),
        ops.rotary(k.transpose(1, 2), cos, sin, implementation=kernel).transpose(1, 2),
    )


def _forward(kernel: str | None, module: nn.Module, original_forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _patched_forward(type(module), kernel)(module, *args, **kwargs)


def _patched_forward(cls: Any, kernel: str | None) -> Callable[..., Any]:
    if (cls, kernel) not in _PATCHED_FORWARDS:
        _PATCHED_FORWARDS[cls, kernel] = _with_rotary_function(cls.forward, partial(_apply_rotary, kernel))
    return _PATCHED_FORWARDS[cls, kernel]


def _rotary_function_of(cls: Any) -> Any:
    """The `apply_rotary_pos_emb` that the class's forward calls, if it calls one."""
    forward = inspect.unwrap(cls.forward)
    is_plain_function = isinstance(cls.forward, FunctionType) and isinstance(forward, FunctionType)
    if not is_plain_function or _FUNCTION_NAME not in forward.__code__.co_names:
        return None
    return forward.__globals__.get(_FUNCTION_NAME)


def _with_rotary_function(function: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of the function, in which `apply_rotary_pos_emb` means the replacement."""
    global_names = function.__globals__
    cells = function.__closure__
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        # With the module's name among them, torch.compile would look the others up in the module.
        global_names = {name: value for name, value in global_names.items() if name != "__name__"}
        global_names[_FUNCTION_NAME] = replacement
    elif cells:  # A decorator holds the function that it wraps in a cell.
        cells = tuple(
            CellType(_with_rotary_function(wrapped, replacement)) if cell == CellType(wrapped) else cell
            for cell in cells
        )
    copy = FunctionType(function.__code__, global_names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
