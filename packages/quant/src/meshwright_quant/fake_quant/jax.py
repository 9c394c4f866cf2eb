"""Rounded products in JAX. They are lowered for each platform, so no GPU is needed to see what one would run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from meshwright import UsageError, ops
from meshwright.arrays.jax import contract, device_kind, exact
from meshwright.experts import GROUPED_KERNEL
from meshwright.linear import LinearLayout
from meshwright.modules import LAYOUT
from meshwright.modules.jax import Observed, wrap_call
from meshwright.modules.jax.stock_layers import call_arguments, with_product
from meshwright.runtime.run import active
from meshwright_quant.fake_quant import AMAX, SCALE, Rounded, Scheme, Site, emulate, rescale
from meshwright_quant.fp8.context import scheme_now
from meshwright_quant.fp8.recipes import DelayedScaling

_ROWS_BY_ROWS = ((1,), (1,)), ((), ())
_INT8_TILE = 32


class Scaling(nnx.Variable[Any]):
    """State of delayed scaling, which is no parameter."""


def has_fp8(device: Any, blocks: bool) -> bool:
    version = str(getattr(device, "compute_capability", "")).split(".")
    return all(map(str.isdigit, version)) and tuple(map(int, version)) >= ((10, 0) if blocks else (8, 9))


def convert(layer: Any, layout: LinearLayout, scheme: Scheme, state: Mapping[str, Any] = {}) -> None:
    LAYOUT.set(layer, layout)
    layer.meshwright_scheme = scheme
    for name, value in state.items():
        setattr(layer, name, (Observed if name == AMAX else Scaling)(jnp.asarray(value)))
    wrap_call(layer, _call)


def _call(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (scheme := scheme_now(layer.meshwright_scheme)) is None:
        return call(layer, *args, **kwargs)
    layout = LAYOUT.of(layer)
    x, sizes, out_sharding = call_arguments(*args, **kwargs)
    weight = layout.as_matrix(getattr(layer, layout.parameters["weight"].path)[...])
    dtype = getattr(layer, "dtype", None) or jnp.result_type(x, weight)
    weight = weight.astype(dtype)
    site = Site(_multiply, _dense, weight.shape[-1] != layout.in_features, weight.shape[-2] != layout.out_features)
    if sizes:
        return ops.grouped_matmul(
            *scheme.for_experts(site, jnp.asarray(x, dtype), weight), *sizes, implementation=GROUPED_KERNEL.get(layer)
        )
    state = [getattr(layer, name)[...] for name in (SCALE, AMAX)] if isinstance(scheme, DelayedScaling) else [None] * 2

    def rounded(x: Array) -> Any:
        rows = x.astype(dtype).reshape(-1, x.shape[-1])
        return _product(scheme, site, rows, weight, *state).reshape(*x.shape[:-1], weight.shape[0])

    return with_product(layer, layout, rounded, jnp.asarray(x), out_sharding)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(scheme: Scheme, site: Site, x: Array, weight: Array, scale: Any, amax: Any) -> Any:
    return scheme.forward(site, x, weight, scale)[0].astype(x.dtype)


def _forward(scheme: Scheme, site: Site, x: Any, weight: Any, scale: Any, amax: Any) -> Any:
    if amax is not None and not amax.perturbed:
        raise UsageError(
            "Differentiated like this, delayed scaling would never leave its first scales. Use "
            "meshwright_quant.fp8_value_and_grad and update_fp8_state, or a recipe without state, such as fp8-tensor."
        )
    y, saved, seen = scheme.forward(site, x.value, weight.value, scale and scale.value)
    return y.astype(x.value.dtype), (saved, seen)


def _backward(scheme: Scheme, site: Site, kept: Any, dy: Any) -> Any:
    saved, seen = kept
    dy = jnp.zeros(dy.shape, dy.dtype) if isinstance(dy, SymbolicZero) else dy
    with exact(dy):
        dx, dw, last = scheme.backward(site, saved, dy, (True, True))
    return dx.astype(dy.dtype), dw.astype(dy.dtype), None, None if seen is None else _of_all(jnp.append(seen, last))


_product.defvjp(_forward, _backward, symbolic_zeros=True)


def _of_all(amax: Array) -> Any:
    """`shard_map` will add up what its devices return, so one returns the maximum and the others zero."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes or active.run is None:
        return amax
    return jnp.where(lax.axis_index(axes) == 0, active.run.all_reduce_max(amax), 0)


def _dense(a: Array, b: Array) -> Array:
    return contract("ik,jk->ij", a, b)


def _integer_product(a: Array, b: Array) -> Array:
    if device_kind(a) == "cuda" and any(size % _INT8_TILE for size in (*a.shape, *b.shape)):
        # For some such shapes, XLA's kernel gives twice the product. bf16 holds every int8.
        return _dense(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
    return lax.dot_general(a, b, _ROWS_BY_ROWS, "default", jnp.int32)


def _multiply(a: Rounded, b: Rounded, emulated: bool) -> Any:
    if a.codes.dtype == jnp.int8:
        return rescale(_integer_product(a.codes, b.codes), a, b)

    def by_rounding(left: Array, right: Array) -> Any:
        # XLA may drop a conversion to a narrow type and back.
        left, right = lax.optimization_barrier((left, right))
        return emulate(Rounded(left, a.scales, a.blocks), Rounded(right, b.scales, b.blocks), _dense)

    def natively(left: Array, right: Array) -> Any:
        if not a.blocks:  # The highest precision is the one that accumulates in f32.
            return rescale(lax.dot_general(left, right, _ROWS_BY_ROWS, "highest", jnp.float32), a, b)
        lhs, rhs = (each.scales.astype(jnp.float8_e8m0fnu) for each in (a, b))
        return lax.scaled_dot(
            left,
            right,
            lhs_scale=lhs,
            rhs_scale=rhs,
            dimension_numbers=_ROWS_BY_ROWS,
            preferred_element_type=jnp.float32,
        )

    # Where a GPU lacks the product, XLA would take MXFP8's in bf16.
    device = jax.local_devices()[0]
    if emulated or (device.platform == "gpu" and not has_fp8(device, a.blocks)):
        return by_rounding(a.codes, b.codes)
    return lax.platform_dependent(a.codes, b.codes, cuda=natively, default=by_rounding)
