"""Brings arguments into the few dtypes and shapes that the library reads."""

from collections.abc import Sequence

from meshwright.arrays import Array, dtype_name, framework_of, namespace
from meshwright_kernels_cpu.launching import rows_of
from meshwright_kernels_cpu.support import FLOATS


def as_rows(x: Array) -> Array:
    return x.reshape(rows_of(x.shape))


def in_dtype(x: Array | None, name: str) -> Array:
    """Cast an optional array to the dtype of that name."""
    if x is None or dtype_name(x) == name:
        return x
    xp = namespace(x)
    return xp.astype(x, getattr(xp, name))


def in_supported_float(x: Array | None) -> Array:
    """Cast an optional array to f32, unless the library reads its dtype."""
    return x if x is None or dtype_name(x) in FLOATS else in_dtype(x, "float32")


def as_constants(arrays: Sequence[Array]) -> Sequence[Array]:
    """For a kernel that has no gradient. Any but the first may be None."""
    if framework_of(arrays[0]) == "torch":  # Autograd sees no launch.
        return arrays
    stop_gradient = namespace(arrays[0]).stop_gradient
    return [x if x is None else stop_gradient(x) for x in arrays]
