"""The backward pass of the low-rank adapters that share an input."""

from collections.abc import Iterator, Sequence

from meshwright.arrays import Array, dtype_name, namespace
from meshwright.descriptions import Call
from meshwright.kernels.adapters import LOW_RANK, narrowed, of_each_adapter, scaled, through_downs
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import LENGTH, Normal, checked_on

_AXES = {"low": ("tokens", "rank"), "x": ("tokens", "in"), "dx": ("tokens", "in"), "dy": ("tokens", "out")}
OP = Op("adapter_gradients", _AXES | {"a": ("rank", "in"), "b": ("out", "rank")}, crosses_shards=True)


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
    """`dx` plus the adapters' share of it, and then the gradients of each one's `a` and `b`. It may overwrite `dx`.

    An adapter adds scale * (x @ a.T) @ b.T to an output whose gradient is `dy`, and `more` has those three for each
    other adapter. `low` has every x @ a.T, side by side, and the products are taken in its dtype. Each result has the
    dtype of what it is the gradient of. All are matrices, and whole on this device. Without `for_input`, the first
    result is left out.
    """
    layers = (dy, a, b, *more)
    rows, width = x.shape
    wanted = [(rows, sum(it.shape[0] for it in layers[1::3])), x.shape]
    for out, rank in (it.shape for it in layers[2::3]):
        wanted += [(rows, out), (rank, width), (out, rank)]
    if (shapes := [it.shape for it in (low, x if dx is None else dx, *layers)]) != wanted:
        raise OP.refuse(f"beside x of {(rows, width)}, the others must have the shapes {wanted}, not {shapes}.")
    if len(layers) != 3 * len(scales):
        raise OP.refuse(f"each adapter needs a scale, and there are {len(scales)} for {len(layers) // 3}.")
    features = {dtype_name(it): True for it in (*layers[1::3], *layers[2::3])} | {"many": len(scales) > 8}
    features |= {"high_rank": any(a.shape[0] > LOW_RANK for a in layers[1::3]), "no_input": not for_input}
    options = {} if for_input else {"for_input": False}
    found: tuple[Array, ...] = OP.run(implementation, features, low, x, dx, *layers, scales=scales, **options)
    return found


def reference(
    low: Array, x: Array, dx: Array | None, *layers: Array, scales: Sequence[float], for_input: bool = True
) -> tuple[Array, ...]:
    xp = namespace(low)
    low, x, *given = map(xp.stop_gradient, (low, x, *layers))
    ups = narrowed(given[2::3], scales, low.dtype)
    d_lows = [xp.gemm_as(low.dtype, dy, b) for dy, b in zip(given[::3], ups, strict=True)]
    d_ups = []
    for dy, b, own_low, scale in of_each_adapter(low, given, scales):
        if xp.device_kind(dy) == "cpu":  # There the narrow operand is the faster one to transpose.
            d_ups.append(scaled(xp.gemm_as(b.dtype, own_low, dy, "tn").T, scale))
        else:
            d_ups.append(scaled(xp.gemm_as(b.dtype, dy, own_low, "tn"), scale))
    return through_downs(d_lows, d_ups, x, dx, given[1::3], for_input=for_input)


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    rank = min(call.width, 16)
    inputs = {"low": normal(LENGTH, rank), "x": normal(LENGTH, 64), "dy": normal(LENGTH, 320)}
    adapter = {"a": normal(rank, 64), "b": normal(320, rank), "scales": (0.7,)}
    yield Sample(adapter_gradients, inputs, adapter | {"dx": None, "for_input": "no_input" not in call.features})
