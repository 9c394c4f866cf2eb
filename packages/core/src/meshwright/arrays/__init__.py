"""One namespace for NumPy, torch and JAX arrays: the array API, and what it lacks.

| Addition | Meaning |
|---|---|
| `bfloat16`, `float16`, `float8_e4m3fn`, `float8_e5m2` | dtypes |
| `bitcast(x, dtype)` | the same bits, read as a dtype of equal size |
| `erf(x)`, `stop_gradient(x)` | as elsewhere |
| `lookup(table, indices)` | `table[indices]` for a small NumPy table of f32 rows |
| `count_at_most(ordered, x)` | in int32, how many of a sorted row are at most each value in that row of `x` |
| `running_max(x, axis)` | the cumulative maximum |
| `gemm(a, b, form)` | the matmul of two matrices. As in BLAS, a "t" in the form transposes that operand |
| `gemm_as(dtype, a, b, form)` | that matmul in this dtype, with no rounding on the way if the device allows |
| `gemm_add(total, a, b, form)` | that matmul plus `total`, which may be None, and may be overwritten |
| `device_of(x)` | what to pass as `device=`, also under a trace |
| `device_kind(x)` | "cpu", "cuda", "tpu" and so on |
| `is_concrete(x)` | whether the values can be read now |
| `is_local(x)` | whether they can, and lie in one device's memory |
| `host_value(function, x)` | `int(function(x))`, with no wait if `x` has a host copy. A CUDA graph may assume it |
| `derived(function, x)` | `function(x)`, which then keeps such a copy too |
| `exact(x)` | a context in which matmuls keep their inputs' precision: no autocast |
| `fused(function)` | `function(options, *arrays)`, compiled if that is how the framework avoids temporaries |
"""

import sys
from typing import Any, TypeAlias

import numpy as np

from meshwright.errors import UsageError

__all__ = ["Array", "dtype_name", "float_name", "framework_of", "is_array", "is_floating", "namespace", "widen"]

#: A NumPy, torch or JAX array. They have no common type, so this is `Any`.
Array: TypeAlias = Any

# Tuples, here and below, since torch.compile cannot trace a union of these classes.
_NUMPY = np.ndarray, np.generic
_FLOATS = {
    **dict.fromkeys(("bf16", "bfloat16"), "bfloat16"),
    **dict.fromkeys(("f16", "fp16", "float16", "half"), "float16"),
    **dict.fromkeys(("f32", "fp32", "float32"), "float32"),
    **dict.fromkeys(("f64", "fp64", "float64"), "float64"),
}


def framework_of(x: Array) -> str:
    """The framework that an array belongs to: "numpy", "torch" or "jax". No framework is imported.

    Args:
        x: An array. Anything else raises a `UsageError`.
    """
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        return "torch"
    if isinstance(x, _NUMPY):
        return "numpy"
    if "jax" in sys.modules and isinstance(x, (sys.modules["jax"].Array, sys.modules["jax"].ShapeDtypeStruct)):
        return "jax"
    raise UsageError(f"Expected a NumPy, torch or JAX array, not {type(x).__name__}.")


def is_array(x: Any) -> bool:
    """Whether a value is a NumPy, torch or JAX array. NumPy's scalars and JAX's abstract arrays count.

    Args:
        x: Any value.
    """
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        return True
    if isinstance(x, _NUMPY):
        return True
    return "jax" in sys.modules and isinstance(x, (sys.modules["jax"].Array, sys.modules["jax"].ShapeDtypeStruct))


def namespace(x: Array) -> Any:
    """The array API namespace for an array's framework, with the additions that `meshwright.arrays` lists.

    Args:
        x: A NumPy, torch or JAX array.

    >>> x = np.float32([1, -2])
    >>> xp = namespace(x)
    >>> xp.abs(x).tolist(), xp.device_kind(x)
    ([1.0, 2.0], 'cpu')
    """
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
    """The name of an array's dtype, as all frameworks spell it, such as "bfloat16".

    Args:
        x: An array of any framework.
    """
    return str(x.dtype).removeprefix("torch.")


def float_name(text: str) -> str:
    """Normalize the name of a floating dtype, or raise a `UsageError`.

    Args:
        text: A common spelling, such as "bf16", "fp32" or "torch.float16".

    >>> float_name("bf16")
    'bfloat16'
    """
    spelling = str(text).strip().lower().removeprefix("torch.")
    if (name := _FLOATS.get(spelling)) is None:
        raise UsageError(f"{text!r} is not a floating dtype. Use f16, bf16, f32 or f64.")
    return name


def is_floating(x: Array) -> bool:
    """Whether an array has a floating dtype, bf16 and FP8 included.

    Args:
        x: An array of any framework.
    """
    return dtype_name(x).startswith(("float", "bfloat"))


def widen(x: Array) -> Array:
    """Upcast an array to f32, unless it is in f32 or f64 already.

    Args:
        x: An array of any framework.
    """
    xp = namespace(x)
    return x if dtype_name(x) in ("float32", "float64") else xp.astype(x, xp.float32)
