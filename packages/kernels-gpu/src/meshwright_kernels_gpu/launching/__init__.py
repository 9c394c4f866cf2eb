"""Launches a Triton kernel on the arrays of either framework.

A kernel's parameters are its inputs, its outputs, and then what is given by keyword. JAX makes every keyword a
constant, since it tells Triton nothing of a number's alignment, without which no load is wide or asynchronous.
So a kernel must work whether a number is a scalar or a constant.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from inspect import Parameter
from typing import Any, NamedTuple, Protocol

from meshwright.arrays import Array, framework_of
from meshwright_kernels_gpu.chips import Chip


class Output(NamedTuple):
    """An array for a kernel to fill.

    Attributes:
        shape: Its shape.
        dtype: Its dtype, as the framework's own object or by name.
        zeroed: Fill it with zeros first. Otherwise what the kernel does not write is undefined.
    """

    shape: Sequence[int]
    dtype: Any
    zeroed: bool = False


class Strided(NamedTuple):
    """An input that is passed as it lies in memory. Any other is made contiguous."""

    array: Array
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    """One call of a kernel, in either framework."""

    kernel: Any
    inputs: Sequence[Any]
    outputs: Sequence[Output]
    grid: Any
    keywords: dict[str, Any]
    #: From an output's index to that of an input of its shape and dtype, whose memory it may take.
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
    """Set attributes of this thread's `mode` for a while."""
    previous = {key: getattr(mode, key) for key in changes}
    vars(mode).update(changes)
    try:
        yield
    finally:
        vars(mode).update(previous)


class Backend(Protocol):
    """How a framework launches and times kernels."""

    def run(self, call: Launch, first: Any) -> list[Any]:
        """Launch on the device of the array `first`, and return the outputs."""

    def describe_chip(self, index: int) -> Chip:
        """The GPU with this local index."""

    def chip_of(self, x: Any) -> Chip:
        """The GPU that holds the array, or the one that the interpreter plays."""

    def with_strides(self, x: Any) -> tuple[Any, tuple[int, ...]]:
        """The array, copied if a kernel could not read it as it lies, and its strides in elements."""

    def as_constant(self, number: int, /) -> Any:
        """The number, marked to be compiled in."""

    def can_time(self, x: Any) -> bool:
        """Whether kernels on this array may be timed now."""

    def seconds(self, function: Callable[..., Any], arrays: tuple[Any, ...]) -> float:
        """The time of `function(*arrays)`."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        import meshwright_kernels_gpu.launching.torch as torch_backend

        return torch_backend
    import meshwright_kernels_gpu.launching.jax as jax_backend

    return jax_backend


def launch(
    kernel: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Output | None],
    grid: Any,
    reused: Mapping[int, int] | None = None,
    /,
    **keywords: Any,
) -> list[Array]:
    """Launch one of our kernels, and return its outputs.

    Where an input or output is None, the kernel is given a pointer that it must not use.

    Args:
        kernel: A `triton.jit` function.
        inputs: Arrays, which may be `Strided`. The first is not None.
        outputs: What to allocate. Where one is None, so is the result.
        grid: The numbers of programs.
        reused: As `Launch.reused`.
        keywords: The kernel's other arguments, and Triton's options.
    """
    first = inputs[0].array if isinstance(inputs[0], Strided) else inputs[0]
    all_inputs = [inputs[0] if x is None else x for x in inputs]
    all_outputs = [Output((1,), first.dtype) if output is None else output for output in outputs]
    keywords["enable_fp_fusion"] = True
    call = Launch(kernel, all_inputs, all_outputs, grid, keywords, reused or {})
    results = backend(framework_of(first)).run(call, first)
    return [None if output is None else result for output, result in zip(outputs, results, strict=True)]


def strided(x: Array) -> Strided:
    """The array with its strides. The last axis is contiguous, and one of size 1 has the stride 0, so it broadcasts."""
    x, strides = backend(framework_of(x)).with_strides(x)
    return Strided(x, tuple(0 if size == 1 else stride for size, stride in zip(x.shape, strides, strict=True)))


def as_constant(number: int, like: Array) -> Any:
    """Mark a keyword, or a part of one, to be compiled in. Each value of it then has a binary of its own."""
    return backend(framework_of(like)).as_constant(int(number))


@cache
def chip_at(framework: str, index: int) -> Chip:
    """The GPU that has this local index in this framework."""
    return backend(framework).describe_chip(index)


def chip_of(x: Array) -> Chip:
    return mode.target or backend(framework_of(x)).chip_of(x)


def is_constant(parameter: Parameter) -> bool:
    return "constexpr" in str(parameter.annotation)


def innermost(kernel: Any) -> Any:
    """The `triton.jit` function inside any autotuner and heuristics."""
    while hasattr(kernel.fn, "arg_names"):
        kernel = kernel.fn
    return kernel
