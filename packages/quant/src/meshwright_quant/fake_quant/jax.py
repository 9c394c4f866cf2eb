"""Fake quantization in JAX. Matmuls are lowered for each platform, so no GPU is needed to see what one would run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from meshwright import UsageError, ops
from meshwright.arrays.jax import device_kind, exact, wide_einsum
from meshwright.experts import GROUPED_KERNEL, add_group_bias
from meshwright.linear import LinearLayout
from meshwright.modules import LAYOUT
from meshwright.modules.jax import Observed, per_device_axes, wrap_call
from meshwright.modules.jax.stock_layers import call_arguments, call_with_matmul
from meshwright.runtime.run import active
from meshwright_quant.fake_quant import AMAX, SCALE, SCHEME, LayerContext, Rounded, Scheme, emulated_matmul, rescale

# The dimension numbers of a @ b.T.
_ROWS_BY_ROWS = ((1,), (1,)), ((), ())
_INT8_TILE = 32


class Scaling(nnx.Variable[Any]):
    """State of delayed scaling, which is no parameter."""


def has_fp8(device: Any, blocks: bool) -> bool:
    version = str(getattr(device, "compute_capability", "")).split(".")
    needed = (10, 0) if blocks else (8, 9)
    return all(map(str.isdigit, version)) and tuple(map(int, version)) >= needed


def convert(layer: Any, layout: LinearLayout, scheme: Scheme, state: Mapping[str, Any] = {}) -> None:
    LAYOUT.set(layer, layout)
    SCHEME.set(layer, scheme)
    for name, value in state.items():
        variable_type = Observed if name == AMAX else Scaling
        setattr(layer, name, variable_type(jnp.asarray(value)))
    wrap_call(layer, _call)


def _call(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    scheme = SCHEME.of(layer).current()
    if scheme is None:
        return call(layer, *args, **kwargs)
    layout = LAYOUT.of(layer)
    x, group_sizes, out_sharding = call_arguments(*args, **kwargs)
    weight = layout.as_matrix(getattr(layer, layout.parameters["weight"].path)[...])
    dtype = getattr(layer, "dtype", None) or jnp.result_type(x, weight)
    weight = weight.astype(dtype)
    context = LayerContext(
        _rounded_matmul,
        _dense_matmul,
        tp_splits_in=weight.shape[-1] != layout.in_features,
        tp_splits_out=weight.shape[-2] != layout.out_features,
    )
    if group_sizes:
        operands = scheme.for_experts(context, jnp.asarray(x, dtype), weight)
        y = ops.grouped_matmul(*operands, *group_sizes, implementation=GROUPED_KERNEL.get(layer))
        return add_group_bias(y, None if layer.bias is None else layer.bias[...], *group_sizes)
    scale = getattr(layer, SCALE)[...] if scheme.has_delayed_state else None
    amax = getattr(layer, AMAX)[...] if scheme.has_delayed_state else None

    def matmul(x: Array) -> Any:
        rows = x.astype(dtype).reshape(-1, x.shape[-1])
        y = _linear(scheme, context, rows, weight, scale, amax)
        return y.reshape(*x.shape[:-1], weight.shape[0])

    return call_with_matmul(layer, layout, matmul, jnp.asarray(x), out_sharding)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _linear(scheme: Scheme, context: LayerContext, x: Array, weight: Array, scale: Any, amax: Any) -> Any:
    """`amax` is an argument only so that the amaxes can leave the backward pass as its gradient."""
    y, _, _ = scheme.forward(context, x, weight, scale)
    return y.astype(x.dtype)


def _linear_forward(scheme: Scheme, context: LayerContext, x: Any, weight: Any, scale: Any, amax: Any) -> Any:
    if amax is not None and not amax.perturbed:
        raise UsageError(
            "Differentiated like this, delayed scaling would never leave its first scales. Use "
            "meshwright_quant.fp8_value_and_grad and update_fp8_state, or a recipe without state, such as fp8-tensor."
        )
    y, saved, operand_amaxes = scheme.forward(context, x.value, weight.value, None if scale is None else scale.value)
    return y.astype(x.value.dtype), (saved, operand_amaxes)


def _linear_backward(scheme: Scheme, context: LayerContext, residuals: Any, grad_output: Any) -> Any:
    saved, operand_amaxes = residuals
    if isinstance(grad_output, SymbolicZero):
        grad_output = jnp.zeros(grad_output.shape, grad_output.dtype)
    with exact(grad_output):
        grad_x, grad_weight, gradient_amax = scheme.backward(
            context, saved, grad_output, needs_grad_x=True, needs_grad_weight=True
        )
    grad_x = grad_x.astype(grad_output.dtype)
    grad_weight = grad_weight.astype(grad_output.dtype)
    if operand_amaxes is None:
        return grad_x, grad_weight, None, None
    return grad_x, grad_weight, None, _max_over_devices(jnp.append(operand_amaxes, gradient_amax))


_linear.defvjp(_linear_forward, _linear_backward, symbolic_zeros=True)


def _max_over_devices(amax: Array) -> Any:
    """`shard_map` will add up what its devices return, so one returns the maximum and the others zero."""
    axes = per_device_axes()
    if not axes or active.run is None:
        return amax
    return jnp.where(lax.axis_index(axes) == 0, active.run.all_reduce_max(amax), 0)


def _dense_matmul(a: Array, b: Array) -> Array:
    return wide_einsum("ik,jk->ij", a, b)


def _int8_matmul(a: Array, b: Array) -> Array:
    if device_kind(a) == "cuda" and any(size % _INT8_TILE for size in (*a.shape, *b.shape)):
        # For some such shapes, XLA's kernel gives twice the result. bf16 holds every int8.
        return _dense_matmul(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
    return lax.dot_general(a, b, _ROWS_BY_ROWS, "default", jnp.int32)


def _rounded_matmul(a: Rounded, b: Rounded, emulate: bool) -> Any:
    if a.codes.dtype == jnp.int8:
        return rescale(_int8_matmul(a.codes, b.codes), a, b)

    def emulated(left: Array, right: Array) -> Any:
        # XLA may drop a conversion to a narrow type and back.
        left, right = lax.optimization_barrier((left, right))
        return emulated_matmul(Rounded(left, a.scales, a.blocks), Rounded(right, b.scales, b.blocks), _dense_matmul)

    def native(left: Array, right: Array) -> Any:
        if not a.blocks:  # The highest precision is the one that accumulates in f32.
            return rescale(lax.dot_general(left, right, _ROWS_BY_ROWS, "highest", jnp.float32), a, b)
        return lax.scaled_dot(
            left,
            right,
            lhs_scale=a.scales.astype(jnp.float8_e8m0fnu),
            rhs_scale=b.scales.astype(jnp.float8_e8m0fnu),
            dimension_numbers=_ROWS_BY_ROWS,
            preferred_element_type=jnp.float32,
        )

    # Where a GPU lacks the matmul, XLA would take MXFP8's in bf16.
    device = jax.local_devices()[0]
    if emulate or (device.platform == "gpu" and not has_fp8(device, a.blocks)):
        return emulated(a.codes, b.codes)
    return lax.platform_dependent(a.codes, b.codes, cuda=native, default=emulated)
