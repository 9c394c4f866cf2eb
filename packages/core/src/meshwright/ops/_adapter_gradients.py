"""The backward pass of the LoRA adapters that share an input."""

from collections.abc import Iterator, Sequence

from meshwright.arrays import Array, dtype_name, namespace
from meshwright.descriptions import Call
from meshwright.kernels.adapters import LOW_RANK, backward_through_a, iter_adapters, scale_and_cast_b, scaled
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import LENGTH, Normal, checked_on

OP = Op(
    "adapter_gradients",
    {
        "low": ("tokens", "rank"),
        "x": ("tokens", "in"),
        "dx": ("tokens", "in"),
        "dy": ("tokens", "out"),
        "a": ("rank", "in"),
        "b": ("out", "rank"),
    },
    crosses_shards=True,
)


def adapter_gradients(
    low: Array,
    x: Array,
    dx: Array | None,
    dy: Array,
    a: Array,
    b: Array,
    *more: Array,
    scales: Sequence[float],
    for_input: bool = True,
    implementation: str | None = None,
) -> tuple[Array, ...]:
    """The backward pass of LoRA adapters that share an input. Each adds scale * (x @ a.T) @ b.T to an output.

    All arrays are matrices, and not sharded.

    Args:
        low: Every adapter's x @ a.T, side by side: (tokens, the sum of the ranks). The matmuls are in its dtype.
        x: The input, (tokens, in).
        dx: The gradient that the input has so far, or None. It may be overwritten.
        dy: The gradient of the first adapter's output, (tokens, out).
        a: The first adapter's A, (rank, in).
        b: The first adapter's B, (out, rank).
        *more: Those three for each other adapter.
        scales: Each adapter's scale.
        for_input: Whether the input's gradient is needed. If not, the first result is left out.
        implementation: A kernel's name. By default, the best that can serve the call.

    Returns:
        `dx` plus the adapters' part of the input's gradient, and then the gradients of each adapter's `a` and `b`.
        Each has the dtype of what it is the gradient of.
    """
    layers = (dy, a, b, *more)
    a_matrices = layers[1::3]
    b_matrices = layers[2::3]
    ranks = [matrix.shape[0] for matrix in a_matrices]
    rows, width = x.shape
    expected = [(rows, sum(ranks)), x.shape]
    for matrix in b_matrices:
        out, rank = matrix.shape
        expected += [(rows, out), (rank, width), (out, rank)]
    shapes = [matrix.shape for matrix in (low, x if dx is None else dx, *layers)]
    if shapes != expected:
        raise OP.error(f"beside x of {(rows, width)}, the others must have the shapes {expected}, not {shapes}.")
    if len(layers) != 3 * len(scales):
        raise OP.error(f"each adapter needs a scale, and there are {len(scales)} for {len(layers) // 3}.")
    features = {dtype_name(matrix): True for matrix in (*a_matrices, *b_matrices)}
    features["many"] = len(scales) > 8
    features["high_rank"] = any(rank > LOW_RANK for rank in ranks)
    features["no_input"] = not for_input
    options = {} if for_input else {"for_input": False}
    gradients: tuple[Array, ...] = OP.run(implementation, features, low, x, dx, *layers, scales=scales, **options)
    return gradients


def reference(
    low: Array, x: Array, dx: Array | None, *layers: Array, scales: Sequence[float], for_input: bool = True
) -> tuple[Array, ...]:
    xp = namespace(low)
    low, x, *detached = map(xp.stop_gradient, (low, x, *layers))
    grad_outputs = detached[::3]
    a_matrices = detached[1::3]
    scaled_bs = scale_and_cast_b(detached[2::3], scales, low.dtype)
    grad_lows = [xp.gemm_as(low.dtype, dy, b) for dy, b in zip(grad_outputs, scaled_bs, strict=True)]
    grad_bs = []
    for dy, b, columns, scale in iter_adapters(low, detached, scales):
        if xp.device_kind(dy) == "cpu":  # There the narrow operand is the faster one to transpose.
            grad_bs.append(scaled(xp.gemm_as(b.dtype, columns, dy, "tn").T, scale))
        else:
            grad_bs.append(scaled(xp.gemm_as(b.dtype, dy, columns, "tn"), scale))
    return backward_through_a(grad_lows, grad_bs, x, dx, a_matrices, for_input=for_input)


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    rank = min(call.width, 16)
    inputs = {"low": normal(LENGTH, rank), "x": normal(LENGTH, 64), "dy": normal(LENGTH, 320)}
    adapter = {"a": normal(rank, 64), "b": normal(320, rank), "scales": (0.7,)}
    yield Sample(adapter_gradients, inputs, adapter | {"dx": None, "for_input": "no_input" not in call.features})
