"""The quantized linear layer for Flax NNX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright import QuantizedArray, ops
from meshwright.experts import GROUPED_KERNEL, add_group_bias
from meshwright.linear import LinearLayout, LinearParameter
from meshwright.modules.jax import Frozen, annotated_spec, is_abstract, is_sharded
from meshwright.modules.jax.stock_layers import MATMUL_OPTIONS, call_arguments, call_with_kernel, call_with_matmul
from meshwright.quantized.jax import delay_dequantization


class QuantizedLinear(nnx.Module):
    """Holds the parts of a quantized array as frozen parameters, and the dense layer's bias, matmul and adapter."""

    def __init__(self, dense: Any, layout: LinearLayout, parts: dict[str, Any], kernel: str | None) -> None:
        self.layout = layout
        self.implementation = kernel
        self.in_features = layout.in_features
        self.out_features = layout.out_features
        self.dtype = getattr(dense, "dtype", None)
        dense_kernel = vars(dense).get("kernel")
        self.kernel_dtype = None if dense_kernel is None else dense_kernel.get_value().dtype
        for role, part in parts.items():
            setattr(self, role, _frozen_part(part, layout.parameters[role], dense_kernel, layout))
        self.bias = nnx.data(dense.bias)
        if layout.has_custom_matmul:
            for name in (*MATMUL_OPTIONS, "precision"):
                setattr(self, name, getattr(dense, name, None))
        if layout.has_builtin_lora:
            self.lora = dense.lora

    def linear_layout(self) -> LinearLayout:
        return self.layout

    def quantized(self) -> QuantizedArray:
        assert self.layout.quantizer is not None
        parts = {role: getattr(self, role)[...] for role in self.layout.parameters if role != "bias"}
        return QuantizedArray.from_parts(parts, self.in_features, self.layout.quantizer)

    def as_projection(self) -> tuple[Any, ...] | None:
        """The weight and bias, for fused projections, or None if a call does more than a plain matmul."""
        if self.implementation or not self.layout.is_plain:
            return None
        bias = None if self.bias is None else self.bias[...]
        return self.quantized(), bias

    @property
    def kernel(self) -> jax.Array:
        """A dense (in, out) copy, for parents that read a layer's kernel and never call it."""
        return self._dense_kernel(self.quantized())

    def _dense_kernel(self, weight: QuantizedArray) -> jax.Array:
        matrix = weight.dequantize()
        kernel: jax.Array = self.layout.as_stored(matrix) if self.layout.transposed else matrix.mT
        return kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x, group_sizes, out_sharding = call_arguments(*args, **kwargs)
        x = jnp.asarray(x)
        if group_sizes:
            x = self._in_compute_dtype(x)
            y = ops.grouped_matmul(x, self.quantized(), *group_sizes, implementation=GROUPED_KERNEL.get(self))
            return add_group_bias(y, None if self.bias is None else self.bias[...], *group_sizes)
        if self.layout.has_custom_matmul:
            kernel = self._dense_kernel(delay_dequantization(x, self.quantized())).astype(self.kernel_dtype)
            return call_with_kernel(self, self.layout, kernel, x, out_sharding)
        return call_with_matmul(self, self.layout, self._matmul, x, out_sharding)

    def _in_compute_dtype(self, x: jax.Array) -> jax.Array:
        """With no `dtype`, Flax's layers promote their input and kernel to one."""
        if self.dtype is None and self.kernel_dtype is not None:
            return x.astype(jnp.result_type(x, self.kernel_dtype))
        return jnp.asarray(x, self.dtype)

    def _matmul(self, x: jax.Array) -> Any:
        return ops.quantized_matmul(self._in_compute_dtype(x), self.quantized(), implementation=self.implementation)


def _frozen_part(part: Any, parameter: LinearParameter, kernel: Any, layout: LinearLayout) -> Frozen:
    """A part of a quantized kernel, with the partitioning that the dense one was annotated with."""
    spec = None if kernel is None else annotated_spec(kernel)
    if spec is None:
        return Frozen(part)
    out_axes, in_axes = layout.axes_of_features(spec)
    names: list[Any] = [None] * part.ndim
    stack_names = tuple(spec)[: len(layout.stack)]
    names[: len(stack_names)] = stack_names
    for dimension, axes in ((parameter.out_axis, out_axes), (parameter.in_axis, in_axes)):
        if dimension is not None and axes:
            names[dimension] = axes if len(axes) > 1 else axes[0]

    dense = kernel.get_value()
    if is_sharded(dense):
        mesh = dense.sharding.mesh
        in_axis = parameter.in_axis
        if in_axis is not None and part.shape[in_axis] % math.prod(mesh.shape[axis] for axis in in_axes):
            names[in_axis] = None  # A row has too few blocks to shard.
        part = _with_sharding(part, jax.NamedSharding(mesh, jax.P(*names)))
    return Frozen(part, out_sharding=tuple(names), eager_sharding=False)


def _with_sharding(part: Any, sharding: jax.NamedSharding) -> Any:
    if is_abstract(part):
        return jax.ShapeDtypeStruct(part.shape, part.dtype, sharding=sharding)
    return jax.device_put(part, sharding)
