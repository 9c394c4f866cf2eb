"""PiSSA (Meng et al., 2024, arXiv:2404.02948): an adapter starts as its weight's largest singular vectors.

The base keeps the *residual*, W - scale * B A, and that is what a quantizer rounds. All of this is NumPy in f64, so the
framework, the mesh and the device change nothing.
"""

from typing import NamedTuple

import numpy as np

from meshwright.arrays import Array
from meshwright.runtime.seeds import generator

# Below this share of the largest singular value, a direction is only rounding.
_NEGLIGIBLE = 1e-6
# The randomized SVD follows so many more directions than it keeps.
_OVERSAMPLING = 8


class Start(NamedTuple):
    """An adapter's initial A and B, in f32."""

    a: Array
    b: Array


def principal_start(weight: Array, random_a: Array, scale: float, init: str) -> Start:
    """The A and B for which scale * B A is the best approximation of a matrix at that rank.

    Args:
        weight: (out, in).
        random_a: LoRA's usual A, (rank, in). Beyond the weight's own rank, the adapter starts with it and a zero B.
        scale: The adapter's.
        init: "pissa", or "pissa_niter_N".
    """
    rank = len(random_a)
    _, _, iterations = init.partition("_niter_")
    matrix = np.asarray(weight, np.float64)
    left, values, right = _randomized_svd(matrix, rank, int(iterations)) if iterations else _top_svd(matrix, rank)
    count = len(values)
    # An SVD leaves each pair's sign open.
    signs = np.sign(right[np.arange(count), np.abs(right).argmax(axis=1)])
    lengths = signs * np.sqrt(values / scale)
    a = np.array(random_a, np.float32)
    b = np.zeros((len(matrix), rank), np.float32)
    a[:count] = lengths[:, None] * right
    b[:, :count] = left * lengths
    return Start(a, b)


def residual(weight: Array, start: Start, scale: float) -> Array:
    """What the base keeps of (..., out, in) weights, in f32."""
    principal = (scale * start.b.astype(np.float64)) @ start.a.astype(np.float64)
    return np.subtract(weight.astype(np.float32, copy=False), principal, out=principal).astype(np.float32)


def _top_svd(matrix: Array, rank: int) -> tuple[Array, Array, Array]:
    """U, S and Vᵀ for at most so many singular values. The smaller Gram matrix gives them faster than a whole SVD."""
    if matrix.shape[0] > matrix.shape[1]:
        left, values, right = _top_svd(matrix.T, rank)
        return right.T, values, left.T
    squares, vectors = np.linalg.eigh(matrix @ matrix.T)
    values = np.sqrt(squares[::-1][:rank].clip(min=0))
    values = values[values > _NEGLIGIBLE * values[0]]
    left = vectors[:, ::-1][:, : len(values)]
    return left, values, (left.T @ matrix) / values[:, None]


def _randomized_svd(matrix: Array, rank: int, iterations: int) -> tuple[Array, Array, Array]:
    """Subspace iteration (Halko et al., 2009, arXiv:0909.4061). Its seed is fixed, so only the weight decides."""
    probes = generator(0, "pissa").standard_normal((matrix.shape[1], rank + _OVERSAMPLING))
    basis = np.linalg.qr(matrix @ probes).Q
    for _ in range(iterations):
        basis = np.linalg.qr(matrix @ np.linalg.qr(matrix.T @ basis).Q).Q
    left, values, right = _top_svd(basis.T @ matrix, rank)
    return basis @ left, values, right
