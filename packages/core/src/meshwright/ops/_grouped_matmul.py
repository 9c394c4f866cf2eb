"""Grouped matmul: a stack of experts, each with its own run of rows."""

from collections.abc import Iterator

import numpy as np

from meshwright.arrays import Array, dtype_name, namespace, widen
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import Normal, checked_on, timed_on
from meshwright.quantized import QuantizedArray, in_format_of

OP = Op(
    "grouped_matmul",
    {"x": ("rows", "in"), "weight": ("expert", "out", "in"), "sizes": ("expert",), "output": ("rows", "out")},
)


def grouped_matmul(
    x: Array, weight: Array | QuantizedArray, sizes: Array, *, implementation: str | None = None
) -> Array:
    """Grouped matmul: the first `sizes[0]` rows times `weight[0].T`, the next `sizes[1]` times `weight[1].T`, etc.

    Args:
        x: (rows, in). Rows after the last group give zeros.
        weight: (groups, out, in), dense or quantized. It is cast to the dtype of `x` for the matmul.
        sizes: (groups,) integers, whose sum is at most the number of rows.
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> grouped_matmul(np.ones((4, 1)), np.array([[[2.0]], [[3.0]]]), np.array([1, 2])).ravel().tolist()
    [2.0, 3.0, 3.0, 0.0]
    """
    quantized = isinstance(weight, QuantizedArray)
    OP.check_arrays(x, weight.codes if quantized else weight, sizes)
    if x.ndim != 2 or len(weight.shape) != 3 or x.shape[1] != weight.shape[2]:
        given = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise OP.error(f"x must be (rows, in) and the weight (groups, out, in), not {given}.")
    if tuple(sizes.shape) != tuple(weight.shape[:1]) or not dtype_name(sizes).startswith("int"):
        raise OP.error(f"sizes must be {weight.shape[0]} integers, not {sizes.dtype} {tuple(sizes.shape)}.")
    features = {weight.quantizer.name: True} if quantized else {}
    return OP.run(implementation, features, x, weight, sizes)


def reference(x: Array, weight: Array | QuantizedArray, sizes: Array) -> Array:
    xp = namespace(x)
    is_quantized = isinstance(weight, QuantizedArray)
    dense = xp.stop_gradient(weight.dequantize(x.dtype)) if is_quantized else xp.astype(weight, x.dtype)
    rows = xp.arange(x.shape[0], device=xp.device_of(x))
    ends = xp.cumulative_sum(sizes)[:, None]
    in_group = (rows >= ends - sizes[:, None]) & (rows < ends)
    by_every_expert = widen(x) @ xp.matrix_transpose(widen(dense))
    return xp.astype(xp.sum(xp.where(in_group[..., None], by_every_expert, 0.0), axis=0), x.dtype)


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    inputs = {"x": normal(48, call.width)}
    arguments: dict[str, Array] = {"sizes": np.array([5, 0, 40], np.int32)}
    weight: Array = in_format_of(call, normal(3, 80, call.width))
    if isinstance(weight, QuantizedArray):
        arguments["weight"] = weight
    else:
        inputs["weight"] = weight
    yield Sample(grouped_matmul, inputs, arguments)


@timed_on(OP.name)
def _typical(call: Call, normal: Normal) -> Iterator[Sample]:
    if not call.features:
        inputs = {"x": normal(8192, call.width), "weight": normal(4, 2048, call.width)}
        yield Sample(grouped_matmul, inputs, {"sizes": np.array([1000, 3000, 2200, 1992], np.int32)})
