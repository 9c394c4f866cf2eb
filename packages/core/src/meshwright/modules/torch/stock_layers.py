"""Recognizes linear layers in PyTorch: `nn.Linear`, its subclasses that act like it, and transformers' `Conv1D`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.linear import LinearLayout, dense_layout

# The attributes that every module has.
_BOOKKEEPING = frozenset(vars(nn.Module()))
_COMPARED_BY_VALUE = (bool, int, float, str, tuple, type(None))
# By fingerprint, whether a subclass acts as a linear layer.
_PROBED: dict[tuple[Any, ...], bool] = {}


def stock_layout(module: nn.Module) -> LinearLayout | None:
    # transformers' Conv1D, in GPT-2, is a linear layer that stores (in, out).
    transposed = type(module).__name__ == "Conv1D" and hasattr(module, "nf")
    if not (transposed or isinstance(module, nn.Linear)):
        return None
    state = dict(module.named_parameters())
    weight = state.get("weight")
    if weight is None or not weight.is_floating_point() or set(state) - {"weight", "bias"}:
        return None
    if not transposed and type(module).forward is not nn.Linear.forward:
        key = fingerprint(module)
        if key not in _PROBED:
            _PROBED[key] = _acts_as_linear(module, state)
        if not _PROBED[key]:
            return None
    return dense_layout(tuple(weight.shape), bias="bias" in state, transposed=transposed)


def _acts_as_linear(module: nn.Module, state: dict[str, nn.Parameter]) -> bool:
    """Subclasses of Linear include routers and scaled heads, so one with its own forward is probed."""
    rows, columns = state["weight"].shape
    values = torch.arange(rows + 2 * columns, device="cpu", dtype=torch.float32).square().sin()
    x = values[-2 * columns :].view(1, 2, columns)
    synthetic = {"weight": values.as_strided((rows, columns), (1, 1)), "bias": values[:rows]}
    synthetic = {name: synthetic[name] for name in state}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        proxy = _proxy_with(module, synthetic)
        before = fingerprint(proxy)
        try:
            result = type(module).forward(proxy, x)
        except Exception:
            return False
        if fingerprint(proxy) != before:  # It keeps something, which a layer in its place would not.
            return False
        expected = nn.functional.linear(x, synthetic["weight"], synthetic.get("bias"))
    if not isinstance(result, Tensor) or result.shape != expected.shape:
        return False
    return bool((result - expected).norm() <= 1e-5 * expected.norm())


def _proxy_with(module: nn.Module, parameters: dict[str, Tensor]) -> nn.Module:
    """A shallow copy with other parameters, so that the module and its hooks see nothing of the probe."""
    proxy = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(proxy)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    vars(proxy)["_parameters"].update(parameters)
    for name, buffer in module.named_buffers(recurse=False):
        setattr(proxy, name, buffer.clone())
    return proxy


def fingerprint(module: nn.Module) -> tuple[Any, ...]:
    """A hashable key that is equal for modules that differ only in their weights' values, so one probe serves all.

    Args:
        module: A torch module, with its submodules.
    """
    return tuple(map(_describe, module.modules()))


def _describe(module: nn.Module) -> tuple[Any, ...]:
    """One module's class, its parameters' shapes and its attributes, without its children's."""
    shapes = [tuple(parameter.shape) for parameter in module.parameters(recurse=False)]
    attributes = [
        repr(value) if isinstance(value, _COMPARED_BY_VALUE) else id(value)
        for name, value in vars(module).items()
        if name not in _BOOKKEEPING
    ]
    return (type(module), *shapes, *attributes)
