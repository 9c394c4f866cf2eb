"""Brings arguments into the few dtypes and shapes that the library reads."""

from meshwright.arrays import Array, dtype_name, namespace
from meshwright_kernels_cpu.launching import rows_of
from meshwright_kernels_cpu.support import FLOATS


def as_rows(x: Array) -> Array:
    return x.reshape(rows_of(x.shape))


def in_dtype(x: Array | None, name: str) -> Array:
    return x if x is None or dtype_name(x) == name else namespace(x).astype(x, getattr(namespace(x), name))


def readable(x: Array | None) -> Array:
    return x if x is None or dtype_name(x) in FLOATS else in_dtype(x, "float32")
