"""Fused projections in JAX."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from meshwright import QuantizedArray, UsageError
from meshwright.arrays.jax import bf16_as_bits, bf16_from_bits, is_bf16_on_a_cpu, match_varying_axes, named_as_bits
from meshwright.modules.jax import per_device_axes
from meshwright.modules.keys import INT16
from meshwright.quantized.jax import delay_dequantization
from meshwright.runtime.run import active
from meshwright_layers.nn import fused_projections
from meshwright_layers.nn.fused_projections import Projection

#: The name by which gradient checkpointing knows the result of a matmul with a weight.
WEIGHT_MATMUL = "weight_matmul"


def project(layers: Sequence[Any], x: Array) -> list[Array]:
    """Each layer's output, from one fused op where that is possible and faster. They are named `WEIGHT_MATMUL`."""
    dtypes = {_matmul_dtype(layer) for layer in layers}
    if len(dtypes) == 1 and is_large(x):
        outputs = try_fused([projection_of(layer) for layer in layers], x, dtypes.pop())
        if outputs:
            return outputs
    return [checkpoint_name(layer(x), WEIGHT_MATMUL) for layer in layers]


def _matmul_dtype(layer: Any) -> Any:
    base = getattr(layer, "base", layer)  # It may have an adapter.
    return getattr(base, "dtype", None)


def is_large(x: Array) -> bool:
    """Whether the input has enough tokens to fuse. On a mesh, only what runs on one device's shard is fused."""
    is_local = active.run is None or active.run.mesh is None or bool(per_device_axes())
    return is_local and fused_projections.has_many_rows(x)


def projection_of(layer: Any) -> Projection | None:
    """The layer's arrays, or None if calling it would do more.

    Whatever wraps a call makes a subclass, which has no `as_projection` of its own.
    """
    if "as_projection" not in vars(type(layer)):
        return None
    fields = layer.as_projection()
    if fields is None or isinstance(fields, Projection):
        return fields
    return Projection(*fields)._replace(int16=INT16.own(layer))


def try_fused(projections: list[Any], x: Array, dtype: Any) -> list[Array] | None:
    """The outputs of the fused op, or None if the layers should be called one by one."""
    x = jnp.asarray(x, dtype)
    # In bf16 on a CPU, a lone layer's own backward pass would save its cast weight, and take one matmul in f32.
    if not fused_projections.is_worth_fusing(x, projections, even_alone=is_bf16_on_a_cpu(x)):
        return None
    int16 = all(layer.int16 for layer in projections)
    leaves, structure = jax.tree.flatten((x, [layer._replace(int16=None) for layer in projections]))
    x, projections = jax.tree.unflatten(structure, match_varying_axes(leaves, leaves))
    outputs: list[Array] = _fused(int16, x, projections)
    return outputs


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(int16: bool, x: Array, projections: list[Projection]) -> list[Array]:
    """`int16` is apart from the layers, where it would be traced."""
    outputs, _ = _outputs_and_low_rank(int16, x, projections)
    return outputs


def _ready_after(x: Array, layer: Projection, weight: Any, *, int16: bool) -> Projection:
    """The layer with a weight that is dequantized no sooner than `x` exists."""
    return layer._replace(weight=delay_dequantization(x, weight), int16=int16)


def _outputs_and_low_rank(int16: bool, x: Array, projections: list[Projection]) -> tuple[list[Array], Array]:
    projections = [_ready_after(x, layer, layer.weight, int16=int16) for layer in projections]
    outputs, low_rank = fused_projections.forward(jnp.astype, _as_matrix(x), projections)
    return [y.reshape(*x.shape[:-1], y.shape[1]) for y in outputs], low_rank


def _as_matrix(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _forward(int16: bool, x: Array, projections: list[Projection]) -> Any:
    """The results are named, so that gradient checkpointing saves them, and not a wider matmul that holds them."""
    results = _once_differentiable(_outputs_and_low_rank(int16, x, projections), (x, projections))
    outputs, low_rank = jax.tree.map(partial(named_as_bits, name=WEIGHT_MATMUL), results)
    return outputs, (bf16_as_bits((x, low_rank[None])), projections)


@jax.custom_jvp
def _once_differentiable(results: Any, sources: Any) -> Any:
    """Both passes read weights through `dequantize`, which has no gradient: a second derivative would miss terms."""
    return results


@_once_differentiable.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise UsageError(
        "Linear layers that run as one product have no second derivative. Set kernels.matmul, and with [quant] also "
        'kernels.quantized_matmul, to "reference".'
    )


def _backward(int16: bool, saved: Any, grad_outputs: list[Array]) -> Any:
    """It computes every gradient, and XLA removes those of frozen weights."""
    activations, projections = saved
    x, low_rank = bf16_from_bits(activations)
    # Without the barrier, XLA would see the forward pass's dequantization, and keep its result.
    weights, grad_outputs = lax.optimization_barrier(([layer.weight for layer in projections], grad_outputs))
    needs_grad = [Projection(*map(_is_differentiable, layer)) for layer in projections]
    projections = [
        _ready_after(dy, layer, weight, int16=int16)
        for layer, weight, dy in zip(projections, weights, grad_outputs, strict=True)
    ]
    tokens = _as_matrix(x)
    grad_outputs = [_as_matrix(dy) for dy in grad_outputs]
    dx, gradients = fused_projections.backward(
        grad_outputs, tokens, low_rank[0], projections, needs_grad, needs_input_grad=True
    )
    gradients = [
        Projection(*map(_cast_like, gradient, layer)) for gradient, layer in zip(gradients, projections, strict=True)
    ]
    return dx.astype(x.dtype).reshape(x.shape), gradients


def _is_differentiable(field: Any) -> Any:
    return not isinstance(field, QuantizedArray | None)


def _cast_like(gradient: Any, primal: Any) -> Any:
    return None if gradient is None else gradient.astype(primal.dtype)


_fused.defvjp(_forward, _backward)
