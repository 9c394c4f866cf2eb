"""Joined projections in JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from meshwright import QuantizedArray, UsageError
from meshwright.arrays.jax import is_bf16_on_a_cpu, stowed, unstowed, varying_alike
from meshwright.quantized.jax import not_before
from meshwright.runtime.run import active
from meshwright_layers.nn import fused_projections
from meshwright_layers.nn.fused_projections import Projection

#: The name by which recomputation knows the product with a weight.
WEIGHT_PRODUCT = "weight_product"


def project(layers: Sequence[Any], x: Array) -> list[Array]:
    """Each layer's output."""
    dtypes = {getattr(getattr(layer, "base", layer), "dtype", None) for layer in layers}
    found = len(dtypes) == 1 and is_large(x) and try_joined(list(map(projection_of, layers)), x, *dtypes)
    return found or [layer(x) for layer in layers]


def is_large(x: Array) -> bool:
    """On a mesh, only what runs on one device's share is joined."""
    is_local = active.run is None or active.run.mesh is None or bool(jax.sharding.get_abstract_mesh().manual_axes)
    return is_local and fused_projections.has_many_rows(x)


def projection_of(layer: Any) -> Projection | None:
    """None if calling the layer would do more. Whatever wraps a call makes a subclass, which has no such method."""
    found = layer.as_projection() if "as_projection" in vars(type(layer)) else None
    return found and Projection(*found)


def try_joined(projections: list[Any], x: Array, dtype: Any) -> list[Array] | None:
    x = jnp.asarray(x, dtype)
    # There, a lone layer's own backward pass would keep its cast weight, and take one product in f32.
    if not fused_projections.is_worth_joining(x, projections, even_alone=is_bf16_on_a_cpu(x)):
        return None
    leaves, structure = jax.tree.flatten((x, projections))
    outputs: list[Array] = _joined(*jax.tree.unflatten(structure, varying_alike(leaves, leaves)))
    return outputs


def _own(x: Array, dtype: Any) -> Any:
    """Named, so that recomputation keeps it, and not the wider product that it is a part of."""
    return checkpoint_name(x.astype(dtype), WEIGHT_PRODUCT)


@jax.custom_vjp
def _joined(x: Array, projections: list[Projection]) -> list[Array]:
    return _results(x, projections)[0]


def _results(x: Array, projections: list[Projection]) -> tuple[list[Array], Array]:
    projections = [it._replace(weight=not_before(x, it.weight)) for it in projections]
    outputs, low = fused_projections.forward(_own, x.reshape(-1, x.shape[-1]), projections)
    return [y.reshape(*x.shape[:-1], y.shape[1]) for y in outputs], low


def _forward(x: Array, projections: list[Projection]) -> Any:
    outputs, low = _once(_results(x, projections), (x, projections))
    return outputs, (stowed((x, low[None])), projections)


@jax.custom_jvp
def _once(results: Any, sources: Any) -> Any:
    """The passes read weights through `dequantize`, which has no gradient: a second derivative would miss terms."""
    return results


@_once.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise UsageError(
        "Linear layers that run as one product have no second derivative. Set kernels.matmul, and with [quant] also "
        'kernels.quantized_matmul, to "reference".'
    )


def _backward(kept: Any, slopes: list[Array]) -> Any:
    """It finds every gradient, and XLA removes those of frozen weights."""
    x, low = unstowed(kept[0])
    projections = kept[1]
    # Without the barrier, XLA would see the forward pass's dequantization, and keep its result.
    weights, slopes = lax.optimization_barrier(([it.weight for it in projections], slopes))
    weights = list(map(not_before, slopes, weights))
    projections = [it._replace(weight=weight) for it, weight in zip(projections, weights, strict=True)]
    wanted = [Projection(*(not isinstance(part, QuantizedArray | None) for part in it)) for it in projections]
    rows, *slopes = (it.reshape(-1, it.shape[-1]) for it in (x, *slopes))
    dx, found = fused_projections.backward(slopes, rows, low[0], projections, (True, wanted))
    found = [Projection(*map(_like, *pair)) for pair in zip(found, projections, strict=True)]
    return dx.astype(x.dtype).reshape(x.shape), found


def _like(gradient: Any, of: Any) -> Any:
    return gradient if gradient is None else gradient.astype(of.dtype)


_joined.defvjp(_forward, _backward)
