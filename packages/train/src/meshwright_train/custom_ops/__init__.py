"""A user's own op, with its backward pass and its shape rule, in both frameworks."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import wrapt

from meshwright import UsageError
from meshwright.arrays import Array, dtype_name, framework_of, is_array, is_floating


class ArraySpec(NamedTuple):
    """An array without its values, as the shape rule of a `custom_op` takes and returns it."""

    shape: tuple[int, ...]
    """Its size along each axis."""
    dtype: str
    """A name, such as "float32"."""

    @classmethod
    def of(cls, x: Array) -> "ArraySpec":
        """That of a NumPy, torch or JAX array."""
        return cls(tuple(x.shape), dtype_name(x))


@dataclass(frozen=True, eq=False)
class Op:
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
        # An import statement, because torch.compile cannot trace importlib.
        if framework == "torch":
            from meshwright_train.custom_ops.torch import apply

            results = apply(self, arrays, options)
        elif framework == "jax":
            results = import_module(f"{__name__}.jax").apply(self, arrays, options)
        else:
            results = self.outputs(arrays, options)
        return (
            results[0] if isinstance(self.shape(*map(ArraySpec.of, arrays), **options), ArraySpec) else tuple(results)
        )

    def specs(self, arrays: Sequence[Array], options: dict[str, Any]) -> list[ArraySpec]:
        found = self.shape(*map(ArraySpec.of, arrays), **options)
        specs = [found] if isinstance(found, ArraySpec) or not isinstance(found, tuple | list) else found
        if not all(isinstance(spec, ArraySpec) for spec in specs):
            raise UsageError(
                f"The shape rule of {self.name} returned {found!r}. Return an ArraySpec, or a tuple of them."
            )
        return [ArraySpec(tuple(spec.shape), spec.dtype) for spec in specs]

    def outputs(self, arrays: Sequence[Array], options: dict[str, Any]) -> list[Array]:
        """A compiler trusts the shape rule, so the results are held to it."""
        return self._checked("forward", self.forward(*arrays, **options), self.specs(arrays, options))

    def gradients(self, arrays: Sequence[Array], count: int, options: dict[str, Any]) -> list[Array]:
        """From `count` inputs, the outputs and their cotangents: one for each floating input, or None for zeros."""
        if self.backward is None:
            raise UsageError(f"{self.name} has no backward pass. Give custom_op one, or stop the gradient before it.")
        inputs = tuple(arrays[:count])
        rest = tuple(arrays[count:])
        outputs = rest[: len(rest) // 2]
        cotangents = rest[len(rest) // 2 :]
        found = _as_list(self.backward(inputs, outputs, cotangents, **options))
        if len(found) != count:
            raise UsageError(f"The backward of {self.name} returned {len(found)} gradients for {count} arrays.")
        own = [
            x * 0 if gradient is None else gradient for gradient, x in zip(found, inputs, strict=True) if is_floating(x)
        ]
        return self._checked("backward", own, [ArraySpec.of(x) for x in inputs if is_floating(x)])

    def _checked(self, what: str, results: Any, specs: list[ArraySpec]) -> list[Array]:
        results = _as_list(results)
        if (found := [ArraySpec.of(x) if is_array(x) else type(x).__name__ for x in results]) != specs:
            raise UsageError(f"The {what} of {self.name} returned {found}, and should return {specs}.")
        return list(results)


def custom_op(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    *,
    shape: Callable[..., Any],
    numpy: bool = False,
) -> Op:
    """An op for NumPy, torch and JAX arrays, which works under `torch.compile`, `jax.jit` and `compile_step`.

    Args:
        name: unique in the process. It is the op's in a torch graph.
        forward: `(*arrays, **options)` to an array, or a tuple of them.
        backward: `(inputs, outputs, cotangents, **options)`, each a tuple, to a gradient or None for each input.
        shape: `(*specs, **options)` to the `ArraySpec` of each output.
        numpy: both passes get NumPy arrays and run on the host. Otherwise they get the caller's.
    """
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name an op. Use letters, digits and underscores.")
    op = Op(name, forward, backward, shape, numpy)
    wrapt.register_post_import_hook(lambda _: import_module(f"{__name__}.torch").register(op), "torch")
    return op


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def _is_plain(x: Any) -> bool:
    return all(map(_is_plain, x)) if type(x) is tuple else x is None or type(x) in (bool, int, float, str)
