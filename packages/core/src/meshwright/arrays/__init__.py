"""One namespace for NumPy, torch and JAX arrays: the array API, and what it lacks.

| Addition | Meaning |
|---|---|
| `bfloat16`, `float16`, `float8_e4m3fn`, `float8_e5m2` | dtypes |
| `bitcast(x, dtype)` | the same bits, read as a dtype of equal size |
| `erf(x)`, `stop_gradient(x)` | as elsewhere |
| `lookup(table, indices)` | `table[indices]` for a small NumPy table of f32 rows |
| `count_at_most(ordered, x)` | in int32, how many of a sorted row are at most each value in that row of `x` |
| `running_max(x, axis)` | the cumulative maximum |
| `gemm(a, b, form)` | of two matrices. As in BLAS, a "t" in the form transposes that operand |
| `gemm_as(dtype, a, b, form)` | that product in this dtype, with no rounding on the way if the device allows |
| `gemm_add(total, a, b, form)` | that plus `total`, which may be None, and may be overwritten |
| `device_of(x)` | what to pass as `device=`, also under a trace |
| `device_kind(x)` | "cpu", "cuda", "tpu" and so on |
| `is_concrete(x)` | whether the values can be read now |
| `is_local(x)` | whether they can, and lie in one device's memory |
| `host_value(function, x)` | `int(function(x))`, with no wait if `x` kept a copy on the host. A graph may assume it |
| `derived(function, x)` | `function(x)`, which then keeps such a copy too |
| `exact(x)` | a context in which products keep their inputs' precision: no autocast |
| `fused(function)` | `function(options, *arrays)`, compiled if that is how the framework avoids temporaries |
"""

import sys
from typing import Any, TypeAlias

import numpy as np

from meshwright.errors import UsageError

__all__ = ["Array", "dtype_name", "float_name", "framework_of", "is_array", "is_floating", "namespace", "widen"]

Array: TypeAlias = Any

# Tuples, here and below, since torch.compile cannot trace a union of these classes.
_NUMPY = np.ndarray, np.generic
_FLOATS = {"bf16": "bfloat16", "bfloat16": "bfloat16", "half": "float16"} | {
    f"{prefix}{bits}": f"float{bits}" for bits in (16, 32, 64) for prefix in ("f", "fp", "float")
}


def framework_of(x: Array) -> str:
    """Which of "numpy", "torch" and "jax" the array belongs to. No framework is imported."""
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        return "torch"
    if isinstance(x, _NUMPY):
        return "numpy"
    if "jax" in sys.modules and isinstance(x, (sys.modules["jax"].Array, sys.modules["jax"].ShapeDtypeStruct)):
        return "jax"
    raise UsageError(f"Expected a NumPy, torch or JAX array, not {type(x).__name__}.")


def is_array(x: Any) -> bool:
    if ("torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)) or isinstance(x, _NUMPY):
        return True
    return "jax" in sys.modules and isinstance(x, (sys.modules["jax"].Array, sys.modules["jax"].ShapeDtypeStruct))


def namespace(x: Array) -> Any:
    """The array API namespace for `x`, with the additions listed above."""
    # Import statements, because torch.compile cannot trace importlib.
    framework = framework_of(x)
    if framework == "torch":
        import meshwright.arrays.torch as for_torch

        return for_torch
    if framework == "jax":
        import meshwright.arrays.jax as for_jax

        return for_jax
    import meshwright.arrays.numpy as for_numpy

    return for_numpy


def dtype_name(x: Array) -> str:
    """The dtype as all frameworks spell it, such as "bfloat16"."""
    return str(x.dtype).removeprefix("torch.")


def float_name(text: str) -> str:
    """The full name of a floating dtype that is written as people do, such as "bf16" or "fp32"."""
    if (name := _FLOATS.get(str(text).strip().lower().removeprefix("torch."))) is None:
        raise UsageError(f"{text!r} is not a floating dtype. Use f16, bf16, f32 or f64.")
    return name


def is_floating(x: Array) -> bool:
    return dtype_name(x).startswith(("float", "bfloat"))


def widen(x: Array) -> Array:
    """`x` in f32, unless it is wider already."""
    xp = namespace(x)
    return x if dtype_name(x) in ("float32", "float64") else xp.astype(x, xp.float32)
