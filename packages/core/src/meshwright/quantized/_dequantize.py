"""The op `dequantize`: one dense matrix from the rows of several, for a matmul that serves them all."""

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
    """Dequantize weights into one dense matrix, under one another. The result has no gradient.

    A kernel's first argument is an empty array of the result's dtype and width. The call's features are the
    quantizers' names, the dense matrices' dtypes, and "adapter" if the kernel is given that keyword.

    Args:
        weight: (out, in), quantized or dense, and not sharded.
        *more: Other such weights, with the same `in`.
        dtype: The result's dtype, or its name.
        a: A LoRA adapter's A, (rank, in). With `b`, scale * b @ a is merged into a single weight before that is
            rounded to `dtype`.
        b: The adapter's B, (out, rank).
        scale: The adapter's scale.
        implementation: A kernel's name. By default, the best that can serve the call.
    """
    weights: tuple[Any, ...] = (weight, *more)
    first = weights[0] if is_array(weight) else weights[0].codes
    xp = namespace(first)
    if isinstance(dtype, str):
        dtype = getattr(xp, dtype)
    like = xp.empty((0, weight.shape[1]), dtype=dtype, device=xp.device_of(first))
    features = {dtype_name(matrix) if is_array(matrix) else matrix.quantizer.name: True for matrix in weights}
    if a is None or b is None:
        return OP.run(implementation, features, like, *weights)
    if more or (b.shape[0], a.shape[1], b.shape[1]) != (*weight.shape, a.shape[0]):
        raise OP.error(f"an adapter of {tuple(b.shape)} @ {tuple(a.shape)} must have the shape of the only weight.")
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
        xp.astype(weight, like.dtype, copy=False) if is_array(weight) else weight.dequantize_without_kernel(like.dtype)
        for weight in weights
    ]
    return xp.stop_gradient(xp.concat(parts) if len(parts) > 1 else parts[0])
