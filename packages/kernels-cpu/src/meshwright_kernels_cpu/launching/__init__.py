"""Calls a kernel of the library on the arrays of any framework, without copying them."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

from meshwright import MeshwrightError
from meshwright.arrays import Array, framework_of
from meshwright_kernels_cpu.library import instruction_set, library

#: A `Tensor` of call.h that is absent.
ABSENT = bytes(80)
#: Packs the first field of a `Tensor`, which is the address of its data.
pack_address = struct.Struct("Q").pack


class Output(NamedTuple):
    """An array for a kernel to fill.

    Attributes:
        shape: Its shape.
        dtype: Its dtype, as the framework's own object.
        overwrites: The index of an input that nothing else uses, whose memory it may take.
    """

    shape: tuple[int, ...]
    dtype: Any
    overwrites: int | None = None


class Launcher(Protocol):
    """How a kernel is run on one kind of array. This is all that NumPy offers."""

    def run(self, kernel: str, inputs: Sequence[Any], outputs: Sequence[Any], numbers: Any, as_rows: bool) -> list[Any]:
        """Do what `launch` describes."""


class Backend(Launcher, Protocol):
    """What PyTorch and JAX offer too: the control flow and arithmetic between launches."""

    def scan_chunks(
        self, body: Callable[..., Any], carry: Any, arrays: Sequence[Any], size: int
    ) -> tuple[Any, list[Any]]:
        """Call `body(carry, start, *chunks)` along the arrays, and concatenate what it returns beside its carry."""

    def skip_if(self, is_idle: Callable[[], Any], work: Callable[[], Any], idle_result: Any) -> Any:
        """Return `work()`. A backend may return `idle_result` instead if `is_idle()`."""

    def weighted_sum(self, x: Any, a: Any, y: Any, b: Any) -> Any:
        """Return `a * x + b * y`. It may overwrite `x`."""

    def schedule_after(self, x: Any, weight: Any) -> Any:
        """Return a weight's (codes, scales, table), such that a compiler cannot dequantize it before `x` exists."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        import meshwright_kernels_cpu.launching.torch as torch_backend

        return torch_backend
    import meshwright_kernels_cpu.launching.jax as jax_backend

    return jax_backend


def launch(
    kernel: str, inputs: Sequence[Array], outputs: Sequence[Output | None], *numbers: float, as_rows: bool = False
) -> list[Array]:
    """Run a kernel of the library, and return its outputs.

    Args:
        kernel: Its name in the library.
        inputs: Arrays of at most four axes. Any but the first may be None.
        outputs: What to allocate for it. Where one is None, so is the result.
        numbers: Its scalar arguments.
        as_rows: Arrays may have any number of axes, of which the kernel sees all but the last as one.
    """
    framework = framework_of(inputs[0])
    launcher = _numpy_launcher() if framework == "numpy" else backend(framework)
    return launcher.run(kernel, inputs, outputs, numbers, as_rows)


def _numpy_launcher() -> Launcher:
    import meshwright_kernels_cpu.launching.numpy as numpy_launcher

    return numpy_launcher


def pack_layout(is_bf16: bool, shape: Sequence[int], strides: Sequence[int]) -> bytes:
    """Pack the fields of a `Tensor` that follow its address."""
    strides = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    missing = 4 - len(shape)
    dtype_tag = 16 if is_bf16 else 0
    return struct.pack("9q", dtype_tag, *shape, *[1] * missing, *strides, *[0] * missing)


def rows_of(shape: Sequence[int]) -> tuple[int, int]:
    """The shape as a matrix, with all axes but the last flattened."""
    return math.prod(shape[:-1]), shape[-1]


def bind_call(kernel: str, tensors: list[bytes], numbers: Any, threads: int, openmp: Any) -> Callable[[], None]:
    """Return a function that runs the kernel on the memory of these packed tensors."""
    return partial(
        _call, instruction_set(), kernel.encode(), b"".join(tensors), _pack_numbers(numbers), threads, openmp
    )


def _call(*arguments: Any) -> None:
    if problem := library().meshwright_run(*arguments):
        raise MeshwrightError(f"The CPU kernel {arguments[1].decode()} failed: {problem.decode()}.")


@lru_cache(1024)
def _pack_numbers(numbers: tuple[float, ...]) -> bytes:
    return struct.pack(f"{len(numbers)}d", *numbers)
