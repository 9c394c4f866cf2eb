"""Launches a Triton kernel on the arrays of either framework.

A kernel's parameters are its inputs, its outputs, and then what is given by keyword. JAX makes every keyword a
constant, since it tells Triton nothing of a number's alignment, without which no load is wide or asynchronous.
So a kernel must work whether a number is a scalar or a constant.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any, NamedTuple

from meshwright.arrays import Array, framework_of
from meshwright_kernels_gpu.chips import Chip


class Output(NamedTuple):
    """An array for a kernel to fill. Unless it is `zeroed`, what the kernel does not write is undefined."""

    shape: Sequence[int]
    dtype: Any
    zeroed: bool = False


class Strided(NamedTuple):
    """An input that is passed as it lies in memory. Any other is made contiguous."""

    array: Array
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    kernel: Any
    inputs: Sequence[Any]
    outputs: Sequence[Output]
    grid: Any
    keywords: dict[str, Any]
    #: From an output's place to that of an input of its shape and dtype, whose memory it may take.
    reused: Mapping[int, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(innermost(self.kernel).__name__)


class _Mode(threading.local):
    #: Stands in for the arrays' own device, to compile or lower without one.
    target: Chip | None = None
    #: If set, nothing runs: PyTorch only allocates the outputs, and gives it the launch and its arguments.
    instead: Callable[[Launch, list[Any]], None] | None = None
    #: If set, each tile that a kernel has is launched, and this is first told the kernel, the variant and the tile.
    every_tile: Callable[[str, str, Any], bool] | None = None


mode = _Mode()


@contextmanager
def in_mode(**changes: Any) -> Iterator[None]:
    former = {key: getattr(mode, key) for key in changes}
    vars(mode).update(changes)
    try:
        yield
    finally:
        vars(mode).update(former)


def launch(
    kernel: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Output | None],
    grid: Any,
    reused: Mapping[int, int] | None = None,
    /,
    **keywords: Any,
) -> list[Array]:
    """The outputs. Where an input or output is None, the kernel is given a pointer that it must not use."""
    arrays = [x.array if isinstance(x, Strided) else x for x in inputs]
    given = [inputs[0] if x is None else x for x in inputs]
    wanted = [Output((1,), arrays[0].dtype) if output is None else output for output in outputs]
    keywords["enable_fp_fusion"] = True
    results = half_of(arrays[0]).run(Launch(kernel, given, wanted, grid, keywords, reused or {}), arrays[0])
    return [None if output is None else result for output, result in zip(outputs, results, strict=True)]


def strided(x: Array) -> Strided:
    """With its last axis contiguous, and the stride 0 along an axis of size 1, which then broadcasts."""
    x, strides = half_of(x).with_strides(x)
    return Strided(x, tuple(0 if size == 1 else stride for size, stride in zip(x.shape, strides, strict=True)))


def fixed(number: int, like: Array) -> Any:
    """A keyword, or a part of one, that is compiled in. Each value of it then has a binary of its own."""
    return half_of(like).fixed(int(number))


def chip_of(x: Array) -> Chip:
    chip: Chip = mode.target or half_of(x).chip_of(x)
    return chip


def half_of(x: Array) -> Any:
    # Import statements, because torch.compile cannot trace importlib.
    if framework_of(x) == "torch":
        import meshwright_kernels_gpu.launching.torch as for_torch

        return for_torch
    import meshwright_kernels_gpu.launching.jax as for_jax

    return for_jax


def is_constant(parameter: Parameter) -> bool:
    return "constexpr" in str(parameter.annotation)


def innermost(kernel: Any) -> Any:
    """The `triton.jit` function inside any autotuner and heuristics."""
    while hasattr(kernel.fn, "arg_names"):
        kernel = kernel.fn
    return kernel
