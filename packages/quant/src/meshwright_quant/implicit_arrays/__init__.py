"""Implicit arrays: quantized or factored arrays that stand in for dense ones, in code that does not know of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

from meshwright import QuantizedArray, UsageError, namespace, ops
from meshwright.arrays import Array, framework_of

__all__ = ["ImplicitArray", "implicit", "stand_in"]

_P = ParamSpec("_P")
_R = TypeVar("_R")

#: The dtypes that a stand-in can have. A cast to any other is made for its rounding, which a stand-in would skip.
DTYPES = ("float16", "bfloat16", "float32", "float64")


class ImplicitArray(ABC):
    """The base of implicit array types of your own, such as a low-rank matrix.

    Make the subclass a dataclass, and pass it to `stand_in`. It needs `shape` and `dtype`, as fields or properties. A
    field holds an array, a quantized or implicit array, a tuple or list of those, or a hashable constant.
    """

    if TYPE_CHECKING:  # At run time, a dataclass would take these for the defaults of its fields.

        @property
        def shape(self) -> tuple[int, ...]: ...

        @property
        def dtype(self) -> Any: ...

    @abstractmethod
    def materialize(self) -> Array:
        """The dense array."""

    def matmul(self, x: Array) -> Array:
        """Compute x @ self.T without the dense array, or return NotImplemented. Only a matrix is asked.

        Args:
            x: An array of shape (..., in), in this array's dtype.
        """
        return NotImplemented


class Backend(Protocol):
    """How a framework makes a stand-in."""

    def wrap(self, array: Any, dtype: Any) -> Any: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from .jax import pytree

    return pytree


def stand_in(array: QuantizedArray | ImplicitArray, dtype: Any = None) -> Any:
    """Wrap a quantized or implicit array, so that it can take the place of the dense one.

    Args:
        array: What to wrap. The stand-in shares its arrays, which are all torch tensors or all JAX arrays.
        dtype: The framework's f16, bf16, f32 or f64. By default f32, or an implicit array's own.

    Returns:
        A tensor in PyTorch. In JAX a pytree, for functions that are wrapped in `implicit`.
    """
    if not isinstance(array, QuantizedArray | ImplicitArray):
        raise UsageError(
            f"stand_in takes a QuantizedArray or an ImplicitArray, not {type(array).__name__}. "
            "Call meshwright.quantize first."
        )
    name = type(array).__name__
    if isinstance(array, ImplicitArray) and not (hasattr(array, "shape") and hasattr(array, "dtype")):
        raise UsageError(f"{name} needs a shape and a dtype. Add them as fields or properties.")
    _, parts_by_path = flatten(array)
    parts = list(parts_by_path.values())
    frameworks = {framework_of(part) for part in parts}
    if frameworks not in ({"torch"}, {"jax"}):
        held = " and ".join(sorted(frameworks)) or "no"
        raise UsageError(f"This {name} holds {held} arrays. Build it from torch tensors only, or JAX arrays only.")
    if dtype is None:
        dtype = array.dtype if isinstance(array, ImplicitArray) else namespace(parts[0]).float32
    return backend(frameworks.pop()).wrap(array, dtype)


def implicit(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Transform a JAX function, so that it takes stand-ins wherever its arguments held dense arrays.

    Args:
        function: It is traced, as by `jax.jit`, and sees ordinary arrays.
    """
    from meshwright_quant.implicit_arrays.jax.interpreter import call

    @wraps(function)
    def transformed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        result: _R = call(function, *args, **kwargs)
        return result

    return transformed


def check_dtype(dtype: Any, name: str | None) -> None:
    """`name` is how the stand-in's framework spells `dtype`, or None if it does not know it."""
    if name not in DTYPES:
        raise UsageError(f"A stand-in cannot have the dtype {dtype!r}. Use its framework's {', '.join(DTYPES)}.")


def dense_values(array: QuantizedArray | ImplicitArray, dtype: Any) -> Array:
    """The values of `array`. As in `quantized_matmul`, scales get no gradient."""
    if isinstance(array, QuantizedArray):
        return namespace(array.codes).stop_gradient(array.dequantize(dtype))
    values = array.materialize()
    if tuple(values.shape) != tuple(array.shape):
        raise UsageError(
            f"{type(array).__name__}.materialize() gave the shape {tuple(values.shape)}, "
            f"but its shape is {tuple(array.shape)}. Make them agree."
        )
    return namespace(values).astype(values, dtype, copy=False)


def matmul_transposed(x: Array, array: QuantizedArray | ImplicitArray) -> Array:
    """x @ array.T in the dtype of `x`, or NotImplemented."""
    if isinstance(array, QuantizedArray):
        return ops.quantized_matmul(x, array)
    xp = namespace(x)
    y = array.matmul(xp.astype(x, array.dtype, copy=False))
    if y is NotImplemented:
        return y
    expected = (*x.shape[:-1], array.shape[0])
    if tuple(y.shape) != expected:
        raise UsageError(
            f"{type(array).__name__}.matmul(x) gave the shape {tuple(y.shape)}. x @ self.T has {expected}."
        )
    return xp.astype(y, x.dtype, copy=False)


@dataclass(frozen=True)
class Structure:
    """All of a value but its arrays, like a pytree's treedef. Both frameworks' compilers need it to be hashable."""

    kind: type | None  # None marks the place of an array.
    children: tuple[tuple[str, Any], ...] = ()

    def unflatten(self, parts: Iterator[Any]) -> Any:
        """The value, with its arrays taken from `parts`."""
        if self.kind is None:
            return next(parts)
        values = {
            name: child.unflatten(parts) if isinstance(child, Structure) else child for name, child in self.children
        }
        if self.kind in (tuple, list):
            return self.kind(values.values())
        if self.kind is dict:
            return values
        # Not by its constructor, whose checks and conversions are not meant for tracers or gradients.
        value: Any = object.__new__(self.kind)
        for name, field in values.items():
            object.__setattr__(value, name, field)
        return value


def flatten(array: QuantizedArray | ImplicitArray) -> tuple[Structure, dict[str, Array]]:
    """The structure of `array`, and its arrays by their paths."""
    parts: dict[str, Array] = {}

    def visit(value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, QuantizedArray | ImplicitArray):
            if not is_dataclass(value):
                raise UsageError(f"{type(value).__name__} is not a dataclass. Decorate it with @dataclass.")
            children = [(field.name, getattr(value, field.name)) for field in fields(value)]
        elif type(value) in (tuple, list):
            children = [(str(index), item) for index, item in enumerate(value)]
        elif type(value) is dict and all(isinstance(key, str) for key in value):
            children = sorted(value.items())
        elif _is_array(value):
            parts[".".join(path)] = value
            return Structure(None)
        else:
            return _checked_constant(value, ".".join((type(array).__name__, *path)))
        return Structure(type(value), tuple((name, visit(child, (*path, name))) for name, child in children))

    structure = visit(array, ())
    return structure, parts


def _is_array(value: Any) -> bool:
    try:
        return framework_of(value) != "numpy" or isinstance(value, namespace(value).ndarray)
    except UsageError:
        return False


def _checked_constant(value: Any, path: str) -> Any:
    try:
        hash(value)
    except TypeError:
        raise UsageError(
            f"{path} is a {type(value).__name__}, which is neither an array nor hashable. Use a tuple, or more fields."
        ) from None
    return value
