"""A user's custom op, with its backward pass and its shape rule, in both frameworks."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import wrapt

from meshwright import UsageError
from meshwright.arrays import Array, dtype_name, framework_of, is_array, is_floating


class ArraySpec(NamedTuple):
    """An array's shape and dtype, as the shape rule of a `custom_op` takes and returns them."""

    shape: tuple[int, ...]
    """Its size along each axis."""
    dtype: str
    """A name, such as "float32"."""

    @classmethod
    def of(cls, x: Array) -> "ArraySpec":
        """Describe an array.

        Args:
            x: A NumPy, torch or JAX array.
        """
        return cls(tuple(x.shape), dtype_name(x))


class Backend(Protocol):
    """How a framework runs a custom op."""

    def apply(self, op: "Op", arrays: Sequence[Any], options: dict[str, Any], /) -> Any:
        """The list of the op's outputs, which have gradients."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


@dataclass(frozen=True, eq=False)
class Op:
    """What `custom_op` returns. The fields are its arguments."""

    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None
    shape: Callable[..., Any]
    numpy: bool

    def __call__(self, *arrays: Array, **options: Any) -> Any:
        if not arrays or len({framework_of(x) for x in arrays}) > 1:
            raise UsageError(f"{self.name} takes arrays of one framework, and anything else by keyword.")
        for key, value in options.items():
            if not _is_plain(value):
                raise UsageError(f"{key} must be a number, text, None or a tuple of them. Pass arrays by position.")
        framework = framework_of(arrays[0])
        if framework == "numpy":
            outputs = self.run_forward(arrays, options)
        else:
            outputs = backend(framework).apply(self, arrays, options)
        has_one_output = isinstance(self._run_shape_rule(arrays, options), ArraySpec)
        return outputs[0] if has_one_output else tuple(outputs)

    def output_specs(self, arrays: Sequence[Array], options: dict[str, Any]) -> list[ArraySpec]:
        result = self._run_shape_rule(arrays, options)
        specs = [result] if isinstance(result, ArraySpec) else _as_list(result)
        if not all(isinstance(spec, ArraySpec) for spec in specs):
            raise UsageError(
                f"The shape rule of {self.name} returned {result!r}. Return an ArraySpec, or a tuple of them."
            )
        return [ArraySpec(tuple(spec.shape), spec.dtype) for spec in specs]

    def run_forward(self, arrays: Sequence[Array], options: dict[str, Any]) -> list[Array]:
        """A compiler trusts the shape rule, so the outputs are checked against it."""
        outputs = _as_list(self.forward(*arrays, **options))
        self._check_results("forward", outputs, self.output_specs(arrays, options))
        return outputs

    def run_backward(self, arrays: Sequence[Array], input_count: int, options: dict[str, Any]) -> list[Array]:
        """A gradient for each floating input. `arrays` has the inputs, then the outputs, and then their gradients."""
        if self.backward is None:
            raise UsageError(f"{self.name} has no backward pass. Give custom_op one, or stop the gradient before it.")
        outputs_end = input_count + (len(arrays) - input_count) // 2
        inputs = tuple(arrays[:input_count])
        outputs = tuple(arrays[input_count:outputs_end])
        grad_outputs = tuple(arrays[outputs_end:])
        results = _as_list(self.backward(inputs, outputs, grad_outputs, **options))
        if len(results) != input_count:
            raise UsageError(f"The backward of {self.name} returned {len(results)} gradients for {input_count} arrays.")
        gradients = []
        for x, gradient in zip(inputs, results, strict=True):
            if is_floating(x):
                gradients.append(x * 0 if gradient is None else gradient)
        self._check_results("backward", gradients, gradient_specs(inputs))
        return gradients

    def _run_shape_rule(self, arrays: Sequence[Array], options: dict[str, Any]) -> Any:
        return self.shape(*map(ArraySpec.of, arrays), **options)

    def _check_results(self, pass_name: str, results: list[Any], expected: list[ArraySpec]) -> None:
        actual = [ArraySpec.of(x) if is_array(x) else type(x).__name__ for x in results]
        if actual != expected:
            raise UsageError(f"The {pass_name} of {self.name} returned {actual}, and should return {expected}.")


def custom_op(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    *,
    shape: Callable[..., Any],
    numpy: bool = False,
) -> Op:
    """Define an op for NumPy, torch and JAX arrays, which works under `torch.compile`, `jax.jit` and `compile_step`.

    Args:
        name: Unique in the process. It is the op's in a torch graph.
        forward: Maps `(*arrays, **options)` to an array, or a tuple of them.
        backward: Maps `(inputs, outputs, grad_outputs, **options)`, each a tuple, to a gradient or None for each input.
        shape: Maps `(*specs, **options)` to the `ArraySpec` of each output.
        numpy: Whether both passes get NumPy arrays and run on the host. Otherwise they get the caller's.

    Returns:
        A function that takes arrays by position, and numbers, text, None or tuples of them by keyword.

    >>> import numpy as np
    >>> power = custom_op("power", lambda x, exponent: x**exponent, shape=lambda x, exponent: x)
    >>> power(np.array([1.0, 2.0]), exponent=3)
    array([1., 8.])
    """
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name an op. Use letters, digits and underscores.")
    op = Op(name, forward, backward, shape, numpy)
    wrapt.register_post_import_hook(lambda _: _register_with_torch(op), "torch")
    return op


def gradient_specs(inputs: Sequence[Array]) -> list[ArraySpec]:
    """Those of the inputs that get a gradient."""
    return [ArraySpec.of(x) for x in inputs if is_floating(x)]


def _register_with_torch(op: Op) -> None:
    from meshwright_train.custom_ops.torch import register

    register(op)


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
