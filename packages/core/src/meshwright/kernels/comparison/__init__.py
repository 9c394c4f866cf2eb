"""Compares a kernel with its op's reference: runs both on NumPy inputs, in any framework, forward and backward."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from meshwright.arrays import Array
from meshwright.kernels.timing import wall_seconds
from meshwright.runtime.seeds import generator

# A few roundings of a dtype, relative to the result's norm.
_TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2, "int16": 5e-4}


@dataclass(frozen=True, eq=False)
class Sample:
    """One call of an op.

    Attributes:
        op: The op's function.
        inputs: By name, the NumPy arrays that get gradients.
        arguments: The other arguments. Arrays among them are NumPy's, and may be quantized.
        label: What an error calls it.
    """

    op: Callable[..., Any]
    inputs: dict[str, Array]
    arguments: dict[str, Any] = field(default_factory=dict)
    label: str = "a sample"


class Backend(Protocol):
    """How a framework runs a sample."""

    def placing(self, device: str) -> AbstractContextManager[Callable[..., Any]]:
        """A context that gives `place(array, dtype=None)`, which puts a NumPy array on the device."""

    def with_gradients(self, call: Callable[..., tuple[Any, ...]], inputs: list[Any]) -> Callable[[], Any]:
        """A function that returns the results of `call(*inputs)`, and then the inputs' gradients."""

    def to_numpy(self, value: Any, /) -> Array:
        """Copy an array to the host."""

    def wait(self, results: Any, /) -> Any:
        """Block until the device has computed these results."""

    def hardware(self, device: str) -> str | None:
        """The device and the framework's version, on which times depend. None where kernels are not timed."""

    def traced(self, call: Callable[..., Any], *inputs: Any) -> list[tuple[str, Any]]:
        """The name and the results of each other way in which the framework runs `call`, such as `jax.jit`."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    if framework == "jax":
        from . import jax

        return jax
    from . import numpy

    return numpy


class _FirstUseChecks(threading.local):
    are_skipped = False


first_use_checks = _FirstUseChecks()


@contextmanager
def skipping_first_use_checks() -> Iterator[None]:
    """A context in which kernels serve without their first-use check, as they must during that check."""
    former = first_use_checks.are_skipped
    first_use_checks.are_skipped = True
    try:
        yield
    finally:
        first_use_checks.are_skipped = former


def compare(sample: Sample, kernel: str, framework: str, dtype: str, device: str) -> None:
    """Assert that a kernel's results and gradients equal the reference's."""

    def run(name: str) -> list[Array]:
        with _forward_backward(sample, name, framework, dtype, device) as forward_backward:
            return [backend(framework).to_numpy(x) for x in forward_backward()]

    for index, (got, wanted) in enumerate(zip(run(kernel), run("reference"), strict=True)):
        label = f"{sample.label}: array {index}"
        assert got.dtype == wanted.dtype, f"{label} is {got.dtype}, not {wanted.dtype}"
        tolerance = _tolerance(sample, dtype, wanted.dtype.name)
        # Where the true gradient is 0 by cancellation, what is left is rounding of values near 1.
        floor = 0.0 if np.any(wanted) else tolerance * math.sqrt(wanted.size)
        assert_close(got, wanted, tolerance, floor, label=label)


def seconds_of(sample: Sample, kernel: str, framework: str, dtype: str, device: str) -> float:
    """The time of the forward and backward passes together."""
    with _forward_backward(sample, kernel, framework, dtype, device) as forward_backward:
        return wall_seconds(forward_backward, backend(framework).wait)


def _tolerance(sample: Sample, input_dtype: str, result_dtype: str) -> float:
    name = sample.op.__name__
    if name == "quantize":
        return 0.0
    if name.startswith("fused_linear"):
        return max(_TOLERANCES["int16"], _TOLERANCES[input_dtype])
    has_own_dtype = name in ("scaled_matmul", "dequantize")
    return _TOLERANCES[result_dtype if has_own_dtype else input_dtype]


@contextmanager
def _forward_backward(
    sample: Sample, kernel: str, framework: str, dtype: str, device: str
) -> Iterator[Callable[[], Any]]:
    """A context that gives a function, which computes the sample's results and then its gradients."""
    runner = backend(framework)
    with skipping_first_use_checks(), runner.placing(device) as place:
        arguments = dict(sample.arguments)
        for name, value in sample.arguments.items():
            if isinstance(value, np.ndarray):
                arguments[name] = place(value)
            elif hasattr(value, "converted"):  # It is quantized.
                arguments[name] = value.converted(place)

        def call(*inputs: Array) -> tuple[Array, ...]:
            given = dict(zip(sample.inputs, inputs, strict=True))
            result = sample.op(**given, **arguments, implementation=kernel)
            return result if isinstance(result, tuple) else (result,)

        if sample.op.__name__ == "quantize":  # Under a trace, quantizing takes no kernel.
            yield call
        else:
            yield runner.with_gradients(call, [place(x, dtype) for x in sample.inputs.values()])


def assert_close(got: Array, wanted: Array, relative: float, absolute: float = 0.0, *, label: str = "") -> None:
    """Assert that two arrays are close: |got - wanted| <= relative * |wanted| + absolute, in the 2-norm.

    Args:
        got: The array under test. It may be anything that NumPy converts.
        wanted: The right values, of the same shape. Where they are infinite, `got` must be equal.
        relative: The tolerance, relative to the norm of `wanted`.
        absolute: A tolerance that is added to that.
        label: What the error calls the array.

    >>> assert_close([1.0, 2.001], [1.0, 2.0], 1e-3)
    """
    got = np.asarray(got).astype(np.float64)
    wanted = np.asarray(wanted).astype(np.float64)
    assert got.shape == wanted.shape, f"{label} has shape {got.shape}, not {wanted.shape}"
    finite = np.isfinite(wanted)
    assert np.array_equal(got[~finite], wanted[~finite]), f"{label} differs where the right value is not finite"
    error = np.linalg.norm(got[finite] - wanted[finite])
    size = np.linalg.norm(wanted[finite])
    assert error <= relative * size + absolute, f"{label} is off by {error:.3g}, in a norm of {size:.3g}"


def cotangent(shape: tuple[int, ...]) -> Array:
    """A fixed random `grad_output` for a result of this shape."""
    return generator(0, f"cotangent {shape}").standard_normal(shape).astype(np.float32)
