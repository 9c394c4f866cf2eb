"""The array namespace for NumPy."""

import math
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

bfloat16 = ml_dtypes.bfloat16
float8_e4m3fn = ml_dtypes.float8_e4m3fn
float8_e5m2 = ml_dtypes.float8_e5m2
running_max = np.maximum.accumulate


def __getattr__(name: str) -> Any:
    return getattr(np, name)


def bitcast(x: Any, dtype: Any) -> Any:
    return x.view(dtype)


def erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def stop_gradient(x: Any) -> Any:
    return x


def lookup(table: Any, indices: Any) -> Any:
    return np.take(table, indices, axis=0)


def count_at_most(ordered: Any, x: Any) -> Any:
    search_rows = np.vectorize(partial(np.searchsorted, side="right"), [np.int32], signature="(n),(m)->(m)")
    return search_rows(ordered, x)


def fused(function: Any) -> Any:
    return function


def device_of(x: Any) -> None:
    return None


def device_kind(x: Any) -> str:
    return "cpu"


def is_concrete(x: Any) -> bool:
    return True


is_local = is_concrete


def derived(function: Any, x: Any) -> Any:
    return function(x)


def host_value(function: Any, x: Any) -> int:
    return int(function(x))


def exact(x: Any) -> Any:
    # Overflow and the like give inf or NaN without a warning, as in the other frameworks.
    return np.errstate(all="ignore")


def gemm(a: Any, b: Any, form: str = "nn") -> Any:
    return (a.T if form == "tn" else a) @ (b.T if form == "nt" else b)


def gemm_as(dtype: Any, a: Any, b: Any, form: str = "nn") -> Any:
    return gemm(a, b, form).astype(dtype, copy=False)


def gemm_add(total: Any, a: Any, b: Any, form: str = "nn") -> Any:
    return gemm(a, b, form) if total is None else total + gemm(a, b, form)
