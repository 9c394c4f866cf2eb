"""The FP8 matmul: two FP8 matrices, each with its scales."""

from collections.abc import Iterator

import ml_dtypes

from meshwright.arrays import Array, dtype_name, float_name, namespace
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import Normal, checked_on, timed_on

OP = Op(
    "scaled_matmul",
    {"a": ("rows", "in"), "b": ("out", "in"), "a_scales": ("rows",), "b_scales": ("out",), "output": ("rows", "out")},
)


def scaled_matmul(
    a: Array, b: Array, a_scales: Array, b_scales: Array, *, dtype: str = "bfloat16", implementation: str | None = None
) -> Array:
    """FP8 matmul: (a * a_scales) @ (b * b_scales).T. It has no gradient.

    Args:
        a: (rows, in), in float8_e4m3fn or float8_e5m2.
        b: (out, in), likewise.
        a_scales: One f32, or one for each row, as (rows,).
        b_scales: Likewise.
        dtype: The name of the result's dtype.
        implementation: A kernel's name. By default, the best that can serve the call.
    """
    OP.check_arrays(a, b, a_scales, b_scales)
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[1] or 0 in b.shape:
        raise OP.error(f"a must be (rows, in) and b (out, in), not {tuple(a.shape)} and {tuple(b.shape)}.")
    xp = namespace(a)
    row_scales = []
    for x, scales in ((a, a_scales), (b, b_scales)):
        if dtype_name(x) not in ("float8_e4m3fn", "float8_e5m2"):
            raise OP.error(f"a and b must be float8_e4m3fn or float8_e5m2, not {dtype_name(x)}.")
        if dtype_name(scales) != "float32" or tuple(scales.shape) not in ((), (x.shape[0],)):
            raise OP.error(
                f"scales must be f32 of shape () or {(x.shape[0],)}, not {scales.dtype} {tuple(scales.shape)}."
            )
        row_scales.append(xp.broadcast_to(scales, (x.shape[0],)))
    return OP.run(implementation, {dtype_name(b): True}, a, b, *row_scales, dtype=float_name(dtype))


def reference(a: Array, b: Array, a_scales: Array, b_scales: Array, *, dtype: str) -> Array:
    xp = namespace(a)
    unscaled = xp.astype(a, xp.float32) @ xp.astype(b, xp.float32).T
    return xp.stop_gradient(xp.astype(unscaled * (a_scales[:, None] * b_scales), getattr(xp, dtype)))


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    yield _sample(call, normal, rows=80)


@timed_on(OP.name)
def _typical(call: Call, normal: Normal) -> Iterator[Sample]:
    yield _sample(call, normal, rows=8192)


def _sample(call: Call, normal: Normal, *, rows: int) -> Sample:
    (b_dtype,) = call.features
    a = normal(rows, call.width).astype(getattr(ml_dtypes, call.dtype))
    b = normal(rows, call.width).astype(getattr(ml_dtypes, b_dtype))
    return Sample(scaled_matmul, {}, {"a": a, "b": b, "a_scales": normal(rows), "b_scales": normal(rows)})
