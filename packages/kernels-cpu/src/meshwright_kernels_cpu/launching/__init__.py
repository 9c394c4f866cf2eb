"""Calls a kernel of the library on the arrays of any framework, without copying them."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from meshwright import MeshwrightError
from meshwright.arrays import Array, framework_of
from meshwright_kernels_cpu.library import instruction_set, library

#: A `Tensor` of call.h that is absent, and its first field.
ABSENT, address = bytes(80), struct.Struct("Q").pack


class Output(NamedTuple):
    """An array for a kernel to fill. With `over`, it may take the place of that input, which nothing else uses."""

    shape: tuple[int, ...]
    dtype: Any
    over: int | None = None


def launch(
    kernel: str, inputs: Sequence[Array], outputs: Sequence[Output | None], *numbers: float, as_rows: bool = False
) -> list[Array]:
    """The outputs. Any input but the first may be None.

    Arrays have at most four axes, or with `as_rows` any number, of which the kernel sees all but the last as one.
    """
    found: list[Array] = half_of(inputs[0]).run(kernel, inputs, outputs, numbers, as_rows)
    return found


def half_of(x: Array) -> Any:
    # Import statements, because torch.compile cannot trace importlib.
    if (framework := framework_of(x)) == "torch":
        import meshwright_kernels_cpu.launching.torch as for_torch

        return for_torch
    if framework == "jax":
        import meshwright_kernels_cpu.launching.jax as for_jax

        return for_jax
    import meshwright_kernels_cpu.launching.numpy as for_numpy

    return for_numpy


def layout(is_bf16: bool, shape: Sequence[int], strides: Sequence[int]) -> bytes:
    """The other fields of a `Tensor`."""
    strides = [stride * (size != 1) for size, stride in zip(shape, strides, strict=True)]
    missing = 4 - len(shape)
    return struct.pack("9q", 16 * is_bf16, *shape, *[1] * missing, *strides, *[0] * missing)


def rows_of(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def prepared(kernel: str, tensors: list[bytes], numbers: Any, threads: int, openmp: Any) -> Callable[[], None]:
    """A function that runs the kernel on that memory."""
    return partial(_call, instruction_set(), kernel.encode(), b"".join(tensors), _packed(numbers), threads, openmp)


def _call(*arguments: Any) -> None:
    if problem := library().meshwright_run(*arguments):
        raise MeshwrightError(f"The CPU kernel {arguments[1].decode()} failed: {problem.decode()}.")


@lru_cache(1024)
def _packed(numbers: tuple[float, ...]) -> bytes:
    return struct.pack(f"{len(numbers)}d", *numbers)
