"""Runs an op with one kernel on NumPy inputs, in any framework, and holds the results to the reference's."""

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

# A few roundings of a dtype, as a share of the result's norm.
_TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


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

    def placing(self, device: str) -> AbstractContextManager[Callable[..., Any]]: ...
    def with_gradients(self, call: Callable[..., tuple[Any, ...]], inputs: list[Any]) -> Callable[[], Any]: ...
    def to_numpy(self, value: Any, /) -> Array: ...
    def wait(self, results: Any, /) -> Any: ...
    def hardware(self, device: str) -> str | None: ...
    def traced(self, call: Callable[..., Any], *inputs: Any) -> list[tuple[str, Any]]: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    if framework == "jax":
        from . import jax

        return jax
    from . import numpy

    return numpy


class _Checking(threading.local):
    under_way = False


checking = _Checking()


@contextmanager
def skipping_first_use_checks() -> Iterator[None]:
    """Kernels that are named inside serve unchecked."""
    former = checking.under_way
    checking.under_way = True
    try:
        yield
    finally:
        checking.under_way = former


def compare(sample: Sample, kernel: str, framework: str, dtype: str, device: str) -> None:
    """Assert that a kernel's results and gradients equal the reference's."""

    def run(name: str) -> list[Array]:
        with _bound(sample, name, framework, dtype, device) as both_passes:
            return [backend(framework).to_numpy(x) for x in both_passes()]

    for index, (got, wanted) in enumerate(zip(run(kernel), run("reference"), strict=True)):
        label = f"{sample.label}: array {index}"
        assert got.dtype == wanted.dtype, f"{label} is {got.dtype}, not {wanted.dtype}"
        tolerance = _tolerance(sample, dtype, wanted.dtype.name)
        # Where the true gradient is 0 by cancellation, what is left is rounding of values near 1.
        floor = 0.0 if np.any(wanted) else tolerance * math.sqrt(wanted.size)
        assert_close(got, wanted, tolerance, floor, label=label)


def seconds_of(sample: Sample, kernel: str, framework: str, dtype: str, device: str) -> float:
    """The time of the forward and backward passes together."""
    with _bound(sample, kernel, framework, dtype, device) as both_passes:
        return wall_seconds(both_passes, backend(framework).wait)


def _tolerance(sample: Sample, input_dtype: str, result_dtype: str) -> float:
    name = sample.op.__name__
    if name == "quantize":
        return 0.0
    has_own_dtype = name in ("scaled_matmul", "dequantize")
    return _TOLERANCES[result_dtype if has_own_dtype else input_dtype]


@contextmanager
def _bound(sample: Sample, kernel: str, framework: str, dtype: str, device: str) -> Iterator[Callable[[], Any]]:
    """Gives a function that finds the results, and then the gradients."""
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
    """Assert |got - wanted| <= relative * |wanted| + absolute in the 2-norm. Infinities must be equal."""
    got = np.asarray(got).astype(np.float64)
    wanted = np.asarray(wanted).astype(np.float64)
    assert got.shape == wanted.shape, f"{label} has shape {got.shape}, not {wanted.shape}"
    finite = np.isfinite(wanted)
    assert np.array_equal(got[~finite], wanted[~finite]), f"{label} differs where the right value is not finite"
    error = np.linalg.norm(got[finite] - wanted[finite])
    size = np.linalg.norm(wanted[finite])
    assert error <= relative * size + absolute, f"{label} is off by {error:.3g}, in a norm of {size:.3g}"


def cotangent(shape: tuple[int, ...]) -> Array:
    """The fixed random weights with which a result of this shape enters the differentiated sum."""
    return generator(0, f"cotangent {shape}").standard_normal(shape).astype(np.float32)
