"""The matmuls of linear layers that share an input, which a kernel may take in 16 bits from the stored weights."""

from collections.abc import Sequence

from meshwright.arrays import Array, dtype_name, is_array, namespace
from meshwright.kernels.dispatch import Op
from meshwright.quantized import QuantizedArray, dequantize

OP = Op(
    "fused_linear",
    {"x": ("tokens", "in"), "weights": ("out", "in"), "outputs": ("tokens", "out")},
    crosses_shards=True,
)

#: A LoRA adapter's A (rank, in), B (out, rank) and scale.
Adapter = tuple[Array, Array, float]


def fused_linear(
    x: Array,
    weight: Array | QuantizedArray,
    *more: Array | QuantizedArray,
    adapters: Sequence[Adapter | None] | None = None,
    implementation: str | None = None,
) -> tuple[Array, ...]:
    """x @ weight.T + scale * (x @ a.T) @ b.T for each weight. The results have no gradient.

    The matmuls are in the dtype of `x`. If that is f32, a kernel may round each row of the operands to 16-bit integers,
    which moves a result by about 2e-4 of its norm. The reference does not. All arrays are matrices, and not sharded.

    Args:
        x: (tokens, in).
        weight: (out, in), quantized or dense.
        *more: Other such weights, with the same `in`.
        adapters: For each weight, the `a`, `b` and `scale` of its LoRA adapter, or None. By default none has one.
        implementation: A kernel's name. By default, the best that can serve the call.

    Returns:
        Each weight's output, and then every adapter's x @ a.T, side by side.

    >>> import numpy as np
    >>> y, low_rank = fused_linear(np.float32([[1, 2]]), np.float32([[3, 4]]))
    >>> y.tolist(), low_rank.shape
    ([[11.0]], (1, 0))
    """
    weights = (weight, *more)
    adapters = adapters or [None] * len(weights)
    if x.ndim != 2 or len(adapters) != len(weights):
        raise OP.error(f"x must be a matrix, and each weight needs an adapter or None, not {len(adapters)} in all.")
    matrices = list(weights)
    for matrix, adapter in zip(weights, adapters, strict=True):
        if tuple(matrix.shape[1:]) != (x.shape[1],):
            raise OP.error(f"beside x of {tuple(x.shape)}, a weight must be (out, in), not {tuple(matrix.shape)}.")
        if adapter is not None:
            a, b, _ = adapter
            if (tuple(a.shape), tuple(b.shape)) != ((len(a), x.shape[1]), (matrix.shape[0], len(a))):
                raise OP.error(f"an adapter of {tuple(b.shape)} @ {tuple(a.shape)} must have its weight's shape.")
            matrices += [a, b]
    results: tuple[Array, ...] = OP.run(
        implementation, features_of(matrices, len(weights)), x, *weights, adapters=adapters
    )
    return results


def features_of(matrices: Sequence[Array | QuantizedArray], layers: int) -> dict[str, bool]:
    """The quantizers' names, the dense matrices' dtypes, and "many" for more than 8 layers."""
    formats = {dtype_name(matrix) if is_array(matrix) else matrix.quantizer.name: True for matrix in matrices}
    return formats | {"many": layers > 8}


def reference(x: Array, *weights: Array | QuantizedArray, adapters: Sequence[Adapter | None]) -> tuple[Array, ...]:
    xp = namespace(x)
    x = xp.stop_gradient(x)

    def times(inputs: Array, matrix: Array | QuantizedArray) -> Array:
        return xp.gemm_as(x.dtype, inputs, dequantize(matrix, dtype=x.dtype), "nt")

    outputs = []
    low_ranks = [x[:, :0]]
    for weight, adapter in zip(weights, adapters, strict=True):
        y = times(x, weight)
        if adapter is not None:
            a, b, scale = adapter
            low_ranks.append(times(x, a))
            y = y + scale * times(low_ranks[-1], b)
        outputs.append(y)
    return (*outputs, xp.concat(low_ranks, axis=1))
