"""LoRA arithmetic that the kernels of `ops.adapter_gradients` share with its reference.

An adapter adds scale * (x @ a.T) @ b.T to a layer's output. `low` holds the x @ a.T of several adapters, side by side.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

from meshwright.arrays import Array, namespace

__all__ = ["LOW_RANK", "backward_through_a", "concat_and_cast", "iter_adapters", "scale_and_cast_b", "scaled"]

#: Up to this rank, an adapter's arithmetic takes less time than reading what it is applied to.
LOW_RANK = 32


def iter_adapters(
    low: Array, layers: Sequence[Array], scales: Sequence[float]
) -> Iterator[tuple[Array, Array, Array, float]]:
    """Iterate over the adapters in the arguments of `ops.adapter_gradients`.

    Args:
        low: Every adapter's x @ a.T, side by side.
        layers: Three arrays for each adapter: its output's gradient, its `a` and its `b`.
        scales: Each adapter's scale.

    Yields:
        An adapter's output's gradient, its `b`, its columns of `low`, and its scale.
    """
    grad_outputs = layers[::3]
    a_matrices = layers[1::3]
    b_matrices = layers[2::3]
    for grad_output, b, columns, scale in zip(grad_outputs, b_matrices, _row_ranges(a_matrices), scales, strict=True):
        yield grad_output, b, low[:, columns], scale


def backward_through_a(
    grad_lows: Sequence[Array],
    grad_bs: Sequence[Array],
    x: Array,
    dx: Array | None,
    a_matrices: Sequence[Array],
    *,
    for_input: bool,
) -> tuple[Array, ...]:
    """Finish the adapters' backward pass: backpropagate through their A matrices.

    Args:
        grad_lows: For each adapter, the gradient of its columns of `low`.
        grad_bs: For each adapter, the gradient of its `b`.
        x: The input that they share.
        dx: The gradient that the input has so far, or None. It may be overwritten.
        a_matrices: Each adapter's `a`.
        for_input: Whether the input's gradient is needed.

    Returns:
        The results of `ops.adapter_gradients`.
    """
    xp = namespace(x)
    grad_low = xp.concat(list(grad_lows), axis=1) if len(grad_lows) > 1 else grad_lows[0]
    grad_as = xp.gemm_as(a_matrices[0].dtype, grad_low, x, "tn")
    results = []
    if for_input:
        if dx is not None:
            dx = xp.stop_gradient(dx)
        grad_input = xp.gemm_add(dx, grad_low, concat_and_cast(a_matrices, grad_low.dtype))
        results.append(xp.astype(grad_input, x.dtype, copy=False))
    for a, rows, grad_b in zip(a_matrices, _row_ranges(a_matrices), grad_bs, strict=True):
        results += [xp.astype(grad_as[rows], a.dtype, copy=False), grad_b]
    return tuple(results)


def _row_ranges(matrices: Sequence[Array]) -> list[slice]:
    """The rows that each matrix has in their concatenation."""
    bounds = accumulate((x.shape[0] for x in matrices), initial=0)
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def concat_and_cast(matrices: Sequence[Array], dtype: Any, scale: float | None = None) -> Array:
    """Concatenate small matrices along their rows, and scale and cast them, in three launches at most.

    Args:
        matrices: Matrices of one width. No gradient reaches them.
        dtype: The result's.
        scale: A factor, or None.
    """
    xp = namespace(matrices[0])
    concatenated = xp.concat(list(matrices)) if len(matrices) > 1 else matrices[0]
    return xp.astype(scaled(xp.stop_gradient(concatenated), scale), dtype, copy=False)


def scale_and_cast_b(b_matrices: Sequence[Array], scales: Sequence[float | None], dtype: Any) -> list[Array]:
    """Multiply each adapter's B matrix by its scale and cast it, in one go where ranks and scales are all equal.

    Args:
        b_matrices: Each adapter's `b`, (out, rank). No gradient reaches them.
        scales: Each adapter's scale, or None.
        dtype: The dtype of matmuls.
    """
    ranks_and_scales = {(b.shape[1], scale) for b, scale in zip(b_matrices, scales, strict=True)}
    if len(ranks_and_scales) > 1:
        return [concat_and_cast([b], dtype, scale) for b, scale in zip(b_matrices, scales, strict=True)]
    concatenated = concat_and_cast(b_matrices, dtype, scales[0])
    return [concatenated[rows] for rows in _row_ranges(b_matrices)]


def scaled(x: Array, scale: float | None) -> Array:
    """Multiply an array by a factor, with no launch if that would change nothing.

    Args:
        x: An array of any framework.
        scale: The factor. None counts as 1.
    """
    return x if scale in (None, 1) else x * scale
