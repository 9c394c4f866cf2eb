"""One dense matrix from the rows of several, for a product that serves them all."""

from typing import Any

from meshwright.arrays import Array, dtype_name, namespace, widen
from meshwright.ops.dispatch import Op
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
    weights, first = (weight, *more), weight.codes if isinstance(weight, QuantizedArray) else weight
    xp = namespace(first)
    dtype = getattr(xp, dtype) if isinstance(dtype, str) else dtype
    like = xp.empty((0, weight.shape[1]), dtype=dtype, device=xp.device_of(first))
    features = {it.quantizer.name if isinstance(it, QuantizedArray) else dtype_name(it): True for it in weights}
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
        it._expanded(like.dtype) if isinstance(it, QuantizedArray) else xp.astype(it, like.dtype, copy=False)
        for it in weights
    ]
    return xp.stop_gradient(xp.concat(parts) if len(parts) > 1 else parts[0])
