"""The gradient of the input that linear layers share, which a kernel may take in 16 bits from the stored weights."""

from meshwright.arrays import Array, namespace
from meshwright.kernels.dispatch import Op
from meshwright.ops._fused_linear import features_of
from meshwright.quantized import QuantizedArray, dequantize

OP = Op(
    "fused_linear_backward",
    {"dy": ("tokens", "out"), "weight": ("out", "in"), "dx": ("tokens", "in")},
    crosses_shards=True,
)


def fused_linear_backward(
    dy: Array, weight: Array | QuantizedArray, *more: Array | QuantizedArray, implementation: str | None = None
) -> Array:
    """The sum of dy @ weight over layers that share an input. It is rounded as `fused_linear`, and has no gradient.

    Args:
        dy: The gradient of the first layer's output, (tokens, out).
        weight: The first layer's weight, (out, in), quantized or dense.
        *more: Those two for each other layer.
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> fused_linear_backward(np.float32([[2]]), np.float32([[3, 4]])).tolist()
    [[6.0, 8.0]]
    """
    layers = (dy, weight, *more)
    weights = layers[1::2]
    expected = []
    for matrix in weights:
        out = matrix.shape[0]
        expected += [(len(dy), out), (out, weight.shape[-1])]
    shapes = [tuple(matrix.shape) for matrix in layers]
    if shapes != expected:
        raise OP.error(f"each layer needs a (tokens, out) gradient and an (out, in) weight, not {shapes}.")
    if any(other.dtype != dy.dtype for other in more[::2]):  # type: ignore[union-attr]
        raise OP.error("the gradients must have one dtype.")
    return OP.run(implementation, features_of(weights, len(weights)), *layers)


def reference(*layers: Array | QuantizedArray) -> Array:
    first: Array = layers[0]
    xp = namespace(first)
    dx = None
    for dy, weight in zip(layers[::2], layers[1::2], strict=True):
        dx = xp.gemm_add(dx, xp.stop_gradient(dy), dequantize(weight, dtype=first.dtype))
    return xp.astype(dx, first.dtype, copy=False)
