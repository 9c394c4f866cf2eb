"""The stand-in as a pytree, which is how JAX's transformations see it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from meshwright import QuantizedArray, UsageError
from meshwright_quant.implicit_arrays import Structure, check_dtype, dense_values, flatten


@dataclass(frozen=True, eq=False, repr=False)
class StandIn:
    """An array of `dtype`, with its last two axes swapped if `transposed`. Its leaves are `parts`."""

    parts: tuple[Any, ...]
    names: tuple[str, ...]
    structure: Structure
    dtype: Any
    transposed: bool = False

    @property
    def array(self) -> Any:
        """The quantized or implicit array."""
        return self.structure.unflatten(iter(self.parts))

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.array.shape)
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def mT(self) -> "StandIn":
        if self.ndim < 2:
            raise UsageError(f"mT needs two axes, and this stand-in has the shape {self.shape}.")
        return replace(self, transposed=not self.transposed)

    @property
    def T(self) -> "StandIn":
        if self.ndim > 2:
            raise UsageError(f"A stand-in of shape {self.shape} cannot reverse its axes. Swap the last two with .mT.")
        return self.mT if self.ndim == 2 else self

    def astype(self, dtype: Any) -> "StandIn":
        return replace(self, dtype=_canonical_dtype(dtype))

    def materialize(self) -> jax.Array:
        values: jax.Array = dense_values(self.array, self.dtype)
        return values.mT if self.transposed else values

    def __repr__(self) -> str:
        # JAX also builds pytrees whose leaves are not arrays, and those have no shape.
        shape = self.shape if all(hasattr(part, "shape") for part in self.parts) else self.parts
        return f"StandIn({getattr(self.structure.kind, '__name__', '')}, {shape}, {self.dtype})"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f"{self!r} was used as an array outside `implicit`. Wrap the function in meshwright_quant.implicit "
            "and pass the stand-in, or the model that holds it, as an argument. Or call its materialize()."
        )

    __jax_array__ = __array__ = __getitem__ = __neg__ = __pow__ = __matmul__ = __rmatmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse


def _flatten_with_keys(w: StandIn) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    leaves = [(jax.tree_util.GetAttrKey(name), part) for name, part in zip(w.names, w.parts, strict=True)]
    return leaves, (w.names, w.structure, w.dtype, w.transposed)


def _unflatten(constants: Any, parts: Any) -> StandIn:
    return StandIn(tuple(parts), *constants)


jax.tree_util.register_pytree_with_keys(StandIn, _flatten_with_keys, _unflatten)


def wrap(array: Any, dtype: Any) -> StandIn:
    structure, parts = flatten(array)
    return StandIn(tuple(parts.values()), tuple(parts), structure, _canonical_dtype(dtype))


def _canonical_dtype(dtype: Any) -> Any:
    try:
        canonical = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
    except TypeError:
        canonical = None
    check_dtype(dtype, getattr(canonical, "name", None))
    return canonical


def is_stand_in(value: Any) -> bool:
    return isinstance(value, StandIn)


def is_quantized(value: Any) -> bool:
    return isinstance(value, StandIn) and isinstance(value.array, QuantizedArray)


def stack_axes(value: Any) -> int:
    """How many leading axes `value` shares with all its leaves. Of a user's type, none is known to be."""
    return max(value.ndim - 2, 0) if is_quantized(value) else 0


def materialized(values: Any, unless: Callable[[Any], Any] = lambda _: False) -> list[Any]:
    """The values, with each stand-in as a dense array, unless `unless` holds for it."""
    return [value.materialize() if is_stand_in(value) and not unless(value) else value for value in values]
