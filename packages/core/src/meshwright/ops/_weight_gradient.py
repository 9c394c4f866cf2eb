"""The gradient of a linear layer's weight, in f32 whatever the dtype of the activations."""

from meshwright.arrays import Array, namespace
from meshwright.kernels.dispatch import Op

OP = Op(
    "weight_gradient",
    {"dy": ("tokens", "out"), "x": ("tokens", "in"), "d_weight": ("out", "in")},
    crosses_shards=True,
)


def weight_gradient(dy: Array, x: Array, *, implementation: str | None = None) -> Array:
    """dy.T @ x as f32, for a master weight in mixed precision. The result has no gradient.

    Args:
        dy: The gradient of the layer's output, (tokens, out), not sharded.
        x: Its input, (tokens, in), in the same dtype.
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> weight_gradient(np.float32([[2]]), np.float32([[3, 4]])).tolist()
    [[6.0, 8.0]]
    """
    OP.check_arrays(dy, x)
    if dy.ndim != 2 or x.ndim != 2 or len(dy) != len(x) or dy.dtype != x.dtype:
        found = f"{dy.dtype} {tuple(dy.shape)} and {x.dtype} {tuple(x.shape)}"
        raise OP.error(f"dy and x must be matrices of one dtype, with a row for each token, not {found}.")
    return OP.run(implementation, {}, dy, x)


def reference(dy: Array, x: Array) -> Array:
    xp = namespace(dy)
    return xp.gemm_as(xp.float32, xp.stop_gradient(dy), xp.stop_gradient(x), "tn")
