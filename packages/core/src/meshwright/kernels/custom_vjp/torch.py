"""A `CustomVJP` in PyTorch. Each pass is a custom op, which `torch.compile` keeps whole, and eager code bypasses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.arrays.torch import exact, selective_checkpointing
from meshwright.kernels.custom_vjp import ALL, CustomVJP

__all__ = ["define_ops"]

_JIT: Any = torch.jit
_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str"}


def apply(vjp: CustomVJP, options: Any, arrays: tuple[Any, ...]) -> Any:
    if not torch.is_grad_enabled():
        return _forward(vjp, options, arrays)
    wanted = tuple([x is not None and x.requires_grad for x in arrays])
    if vjp.backward is None or not any(wanted):
        with torch.no_grad():
            return _forward(vjp, options, arrays)
    if torch.compiler.is_compiling():  # It cannot trace a Function that is given one tensor twice.
        arrays = tuple(x if x is None else x.view_as(x) for x in arrays)
    return _apply(vjp, vjp.for_gradients(options, wanted), wanted, *arrays)


def _forward(vjp: CustomVJP, options: Any, arrays: tuple[Any, ...]) -> Any:
    if torch.compiler.is_compiling() or selective_checkpointing.is_on or _JIT.is_tracing():
        return getattr(torch.ops.meshwright, vjp.name)(list(arrays), *options)
    return vjp.forward(options, *arrays)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vjp: CustomVJP, options: Any, wanted: tuple[bool, ...], *arrays: Any) -> Any:
        results = tuple(_forward(vjp, options, arrays))
        ctx.vjp = vjp
        ctx.options = options
        ctx.wanted = wanted
        ctx.save_for_backward(*vjp.keep(wanted, results, arrays))
        return results[: vjp.num_outputs]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        vjp = ctx.vjp
        arrays = [*grad_outputs, *ctx.saved_tensors]
        if torch.compiler.is_compiling():
            backward_op = getattr(torch.ops.meshwright, f"{vjp.name}_backward")
            results = backward_op(arrays, list(ctx.wanted), *ctx.options)
        else:
            results = _run_backward(vjp, arrays, ctx.wanted, *ctx.options)
        gradients = iter(results)
        return None, None, None, *[next(gradients) if needed else None for needed in ctx.wanted]


_apply: Any = _Function.apply


def _run_forward(vjp: CustomVJP, arrays: list[Any], *options: Any) -> list[Tensor]:
    return vjp.forward(vjp.options(*options), *arrays)


def _run_backward(vjp: CustomVJP, arrays: list[Any], wanted: Any, *options: Any) -> list[Tensor]:
    with exact(arrays[0]):
        return vjp.gradients(vjp.options(*options), tuple(wanted), *arrays)


def define_ops(package: str, without_running: Callable[[], AbstractContextManager[Any]]) -> None:
    """Register PyTorch custom ops for both passes of every `CustomVJP` that a package has made.

    Args:
        package: The start of the name of the modules that define their `forward`.
        without_running: Returns a context in which the passes only allocate their results. That gives the ops'
            shapes.
    """

    def define(name: str, parameters: list[str], function: Callable[..., list[Tensor]]) -> None:
        def real(*args: Any) -> list[Tensor]:
            return function(*args)

        def fake(*args: Any) -> list[Tensor]:
            with without_running():
                return function(*args)

        schema = f"({', '.join(['Tensor?[] arrays', *parameters])}) -> Tensor[]"
        op = torch.library.custom_op(f"meshwright::{name}", real, mutates_args=(), schema=schema)
        op.register_fake(fake)

    for vjp in ALL:
        if not vjp.forward.__module__.startswith(package):
            continue
        options = [f"{_SCHEMA_TYPES[kind]} {key}" for key, kind in get_type_hints(vjp.options).items()]
        define(vjp.name, options, partial(_run_forward, vjp))
        if vjp.backward is not None:
            define(f"{vjp.name}_backward", ["bool[] wanted", *options], partial(_run_backward, vjp))
