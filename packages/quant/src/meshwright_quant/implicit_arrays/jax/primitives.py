"""Rules for the primitives that need no dense weight. Each gives its one result, or NotImplemented."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from meshwright_quant.implicit_arrays import DTYPES, matmul_transposed
from meshwright_quant.implicit_arrays.jax.pytree import StandIn, is_stand_in, stack_axes


def _dot_general(eqn: JaxprEqn, lhs: Any, rhs: Any) -> Any:
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    result: Any = eqn.outvars[0].aval
    if result.dtype.name not in DTYPES or eqn.params.get("out_sharding") is not None:
        return NotImplemented
    if _sums_rows(rhs, rhs_summed, rhs_batch):
        return _contract(lhs, lhs_summed[0], lhs_batch, rhs, result.dtype)
    if _sums_rows(lhs, lhs_summed, lhs_batch):
        y = _contract(rhs, rhs_summed[0], rhs_batch, lhs, result.dtype)
        return y if y is NotImplemented else jnp.moveaxis(y, -1, len(lhs_batch))
    return NotImplemented


def _sums_rows(w: Any, summed: tuple[int, ...], batch: tuple[int, ...]) -> bool:
    """Whether `w` is a matrix, or a batch of them, and only its `in` axis is summed."""
    if not is_stand_in(w):
        return False
    in_axis = w.ndim - (2 if w.transposed else 1)
    batches_over_stack = tuple(batch) == tuple(range(stack_axes(w))) and w.ndim == len(batch) + 2
    return batches_over_stack and tuple(summed) == (in_axis,)


def _contract(x: Any, summed: int, batch: tuple[int, ...], w: StandIn, dtype: Any) -> Any:
    """The matmul, with the axes (*batch, *others of x, out)."""
    if is_stand_in(x):
        x = x.materialize()
    x = jnp.moveaxis(x, (*batch, summed), (*range(len(batch)), -1))
    multiply: Callable[..., Any] = _matmul
    for _ in batch:
        multiply = jax.vmap(multiply)
    # The op answers in the dtype of x, which must then be as wide as the operands and the result.
    if not x.dtype == w.dtype == dtype:
        x = x.astype(jnp.float64 if jnp.float64 in (x.dtype, w.dtype, dtype) else jnp.float32)
    y = multiply(x, w)
    return y if y is NotImplemented else y.astype(dtype)


def _matmul(x: Any, w: StandIn) -> Any:
    return matmul_transposed(x, w.array)


def _transpose(eqn: JaxprEqn, w: StandIn) -> Any:
    swapped = (*range(w.ndim - 2), w.ndim - 1, w.ndim - 2)
    return w.mT if tuple(eqn.params["permutation"]) == swapped else NotImplemented


def _convert(eqn: JaxprEqn, w: StandIn) -> Any:
    dtype = eqn.params["new_dtype"]
    return w.astype(dtype) if dtype.name in DTYPES and eqn.params.get("sharding") is None else NotImplemented


def _keeps_matrices(eqn: JaxprEqn, w: Any) -> bool:
    """Whether the equation only picks matrices from a stack."""
    result: Any = eqn.outvars[0].aval
    return stack_axes(w) > 0 and result.shape[-2:] == w.shape[-2:]


def _slice(eqn: JaxprEqn, w: StandIn) -> Any:
    if not _keeps_matrices(eqn, w):
        return NotImplemented
    strides = eqn.params["strides"] or [1] * w.ndim
    slices = tuple(map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], strides))
    return jax.tree.map(lambda part: part[slices[:-2]], w)


def _dynamic_slice(eqn: JaxprEqn, w: StandIn, *starts: Any) -> Any:
    if not _keeps_matrices(eqn, w):
        return NotImplemented

    def slice_stack(part: Any) -> Any:
        for axis, size in enumerate(eqn.params["slice_sizes"][:-2]):
            part = lax.dynamic_slice_in_dim(part, starts[axis], size, axis, allow_negative_indices=False)
        return part

    return jax.tree.map(slice_stack, w)


def _squeeze(eqn: JaxprEqn, w: StandIn) -> Any:
    axes = eqn.params["dimensions"]
    return jax.tree.map(lambda part: lax.squeeze(part, axes), w) if max(axes) < stack_axes(w) else NotImplemented


#: By the primitive's name.
RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot_general,
    "transpose": _transpose,
    "convert_element_type": _convert,
    "copy": lambda _, w: jax.tree.map(jnp.copy, w),
    "stop_gradient": lambda _, w: lax.stop_gradient(w),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "squeeze": _squeeze,
}
