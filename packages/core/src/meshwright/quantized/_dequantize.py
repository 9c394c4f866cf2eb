"""One dense matrix from the rows of several, for a product that serves them all."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from meshwright.arrays import Array, dtype_name, is_array, namespace, widen
from meshwright.kernels.dispatch import Op

if TYPE_CHECKING:
    from meshwright.quantized import QuantizedArray

OP = Op("dequantize", {"weights": ("out", "in"), "output": ("out", "in")}, crosses_shards=True)


def dequantize(
    weight: Array | QuantizedArray,
    *more: Array | QuantizedArray,
    dtype: Any,
    a: Array | None = None,
    b: Array | None = None,
    scale: float = 1.0,
    implementation: str | None = None,
) -> Array:
    """Each is (out, in), quantized or dense, and whole on this device. The result has no gradient.

    With an adapter's `a` and `b`, scale * b @ a is added to a single weight, before that is rounded to `dtype`.

    A kernel's first argument is an empty array of the result's dtype and width. The call's features are the
    quantizers' names, and the dense matrices' dtypes, and "adapter" if it is given that keyword.
    """
    weights: tuple[Any, ...] = (weight, *more)
    first = weights[0] if is_array(weight) else weights[0].codes
    xp = namespace(first)
    dtype = getattr(xp, dtype) if isinstance(dtype, str) else dtype
    like = xp.empty((0, weight.shape[1]), dtype=dtype, device=xp.device_of(first))
    features = {dtype_name(it) if is_array(it) else it.quantizer.name: True for it in weights}
    if a is None or b is None:
        return OP.run(implementation, features, like, *weights)
    if more or (b.shape[0], a.shape[1], b.shape[1]) != (*weight.shape, a.shape[0]):
        raise OP.refuse(f"an adapter of {tuple(b.shape)} @ {tuple(a.shape)} must have the shape of the only weight.")
    return OP.run(implementation, features | {"adapter": True}, like, weight, adapter=(a, b, scale))


def reference(
    like: Array, *weights: Array | QuantizedArray, adapter: tuple[Array, Array, float] | None = None
) -> Array:
    xp = namespace(like)
    if adapter is not None:
        a, b, scale = adapter
        dense = reference(widen(like), *weights)
        merged = dense + xp.astype(scale * b, dense.dtype, copy=False) @ xp.astype(a, dense.dtype, copy=False)
        return xp.stop_gradient(xp.astype(merged, like.dtype, copy=False))
    parts = [
        xp.astype(it, like.dtype, copy=False) if is_array(it) else it.dequantize_without_kernel(like.dtype)
        for it in weights
    ]
    return xp.stop_gradient(xp.concat(parts) if len(parts) > 1 else parts[0])
