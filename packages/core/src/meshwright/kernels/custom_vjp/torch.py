"""Each pass as a custom op of PyTorch, which `torch.compile` keeps whole. Eager code calls the pass itself."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.arrays.torch import exact, selecting
from meshwright.kernels.custom_vjp import ALL, CustomVJP

__all__ = ["define_ops"]

_JIT: Any = torch.jit
_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str"}


def apply(passes: CustomVJP, options: Any, arrays: tuple[Any, ...]) -> Any:
    if not torch.is_grad_enabled():
        return _forward(passes, options, arrays)
    wanted = tuple([x is not None and x.requires_grad for x in arrays])
    if passes.backward is None or not any(wanted):
        with torch.no_grad():
            return _forward(passes, options, arrays)
    if torch.compiler.is_compiling():  # It cannot trace a Function that is given one tensor twice.
        arrays = tuple(x if x is None else x.view_as(x) for x in arrays)
    return _apply(passes, passes.for_gradients(options, wanted), wanted, *arrays)


def _forward(passes: CustomVJP, options: Any, arrays: tuple[Any, ...]) -> Any:
    if torch.compiler.is_compiling() or selecting.is_on or _JIT.is_tracing():
        return getattr(torch.ops.meshwright, passes.name)(list(arrays), *options)
    return passes.forward(options, *arrays)


class _Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: CustomVJP, options: Any, wanted: tuple[bool, ...], *arrays: Any) -> Any:
        results = tuple(_forward(passes, options, arrays))
        ctx.passes = passes
        ctx.options = options
        ctx.wanted = wanted
        ctx.save_for_backward(*passes.keep(wanted, results, arrays))
        return results[: passes.shown]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        passes = ctx.passes
        arrays = [*cotangents, *ctx.saved_tensors]
        if torch.compiler.is_compiling():
            found = getattr(torch.ops.meshwright, f"{passes.name}_backward")(arrays, list(ctx.wanted), *ctx.options)
        else:
            found = _gradients(passes, arrays, ctx.wanted, *ctx.options)
        gradients = iter(found)
        return None, None, None, *[next(gradients) if needed else None for needed in ctx.wanted]


_apply: Any = _Both.apply


def _results(passes: CustomVJP, arrays: list[Any], *options: Any) -> list[Tensor]:
    return passes.forward(passes.options(*options), *arrays)


def _gradients(passes: CustomVJP, arrays: list[Any], wanted: Any, *options: Any) -> list[Tensor]:
    with exact(arrays[0]):
        return passes.gradients(passes.options(*options), tuple(wanted), *arrays)


def define_ops(package: str, without_running: Callable[[], AbstractContextManager[Any]]) -> None:
    """For the passes of that package. Inside `without_running()`, they must only allocate their results."""

    def define(name: str, parameters: list[str], function: Callable[..., list[Tensor]]) -> None:
        def real(*args: Any) -> list[Tensor]:
            return function(*args)

        def shapes(*args: Any) -> list[Tensor]:
            with without_running():
                return function(*args)

        schema = f"({', '.join(['Tensor?[] arrays', *parameters])}) -> Tensor[]"
        torch.library.custom_op(f"meshwright::{name}", real, mutates_args=(), schema=schema).register_fake(shapes)

    for passes in (each for each in ALL if each.forward.__module__.startswith(package)):
        options = [f"{_SCHEMA_TYPES[kind]} {key}" for key, kind in get_type_hints(passes.options).items()]
        define(passes.name, options, partial(_results, passes))
        if passes.backward is not None:
            define(f"{passes.name}_backward", ["bool[] wanted", *options], partial(_gradients, passes))
