"""The array namespace for JAX, and workarounds for XLA that JAX kernels share."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from meshwright.accelerators import has_f32_output_matmul

__all__ = [
    "add_dependency",
    "bf16_as_bits",
    "bf16_from_bits",
    "compiler_options",
    "device_kind",
    "exact",
    "is_bf16_on_a_cpu",
    "match_varying_axes",
    "named_as_bits",
    "wide_einsum",
]

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # XLA reads a slice of a bf16 array by way of f32, and this pass then moves the conversion out of a scan over
    # layers: every stack of weights and activations would get an f32 copy.
    "cpu": {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"},
    # XLA would compile and time dozens of its own kernels for each matmul, none of which adds in place as cuBLAS does.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}

_GEMM_SUBSCRIPTS = {"nn": "ik,kj->ij", "nt": "ik,jk->ij", "tn": "ki,kj->ij"}

erf = jax.lax.erf
running_max = jax.lax.cummax
stop_gradient = jax.lax.stop_gradient


def __getattr__(name: str) -> Any:
    return getattr(jnp, name)


def compiler_options(platform: str) -> dict[str, Any]:
    """XLA options for the `jax.jit` of a model's step.

    Args:
        platform: A device's `platform`, such as "cpu" or "gpu".
    """
    return _COMPILER_OPTIONS.get(platform, {})


def divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """Correctly rounded division, which on a GPU only XLA's f64 division is."""
    if device_kind(a) != "cuda" or jnp.result_type(a, b) != jnp.float32:
        return a / b
    with jax.enable_x64(True):
        # The factor is exact. Without it, LLVM sees a quotient of two f32, and takes that.
        return ((3 * a.astype(jnp.float64)) / (3 * jnp.asarray(b, jnp.float64))).astype(jnp.float32)


def bitcast(x: jax.Array, dtype: Any) -> jax.Array:
    if x.dtype.name.startswith("float8") and device_kind(x) != "cpu":
        x = jax.lax.optimization_barrier(x)  # If XLA saw it widened again, it would drop the rounding.
    return jax.lax.bitcast_convert_type(x, dtype)


def lookup(table: Any, indices: jax.Array) -> jax.Array:
    return jnp.take(table, indices.astype(jnp.int32), axis=0, mode="clip")


def count_at_most(ordered: jax.Array, x: jax.Array) -> Any:
    return jnp.vectorize(partial(jnp.searchsorted, side="right"), signature="(n),(m)->(m)")(ordered, x)


@cache
def fused(function: Any) -> Any:
    return jax.jit(function, static_argnums=0)


def device_of(x: jax.Array) -> None:
    return None


def device_kind(x: jax.Array) -> str:
    """The kind of device that an array is on: "cpu", "cuda" or "tpu".

    Args:
        x: An array. A traced one is on the devices of the mesh around it, which need not be this machine's.
    """
    platform = next(iter(x.devices())).platform if is_concrete(x) else _traced_platform()
    return "cuda" if platform == "gpu" else str(platform)


def _traced_platform() -> str:
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device and device.device_kind.startswith("TPU"):
        return "tpu"  # In JAX 0.10.0 the device has no platform.
    return getattr(device, "platform", None) or jax.default_backend()


def is_concrete(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct)


def is_local(x: Any) -> bool:
    return is_concrete(x) and len(x.devices()) == 1


def match_varying_axes(arrays: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, mark arrays as varying over every mesh axis that one of the sources varies over.

    Args:
        arrays: The arrays to mark. None stays None.
        sources: The arrays whose axes count. Other values are ignored.
    """
    axes = {axis for x in sources if isinstance(x, jax.Array) for axis in jax.typeof(x).manual_axis_type.varying}

    def mark(x: jax.Array) -> Any:
        missing = axes - jax.typeof(x).manual_axis_type.varying
        return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return [x if x is None else mark(x) for x in arrays]


def derived(function: Any, x: Any) -> Any:
    return function(x)


def host_value(function: Any, x: Any) -> int:
    return int(function(x))


def exact(x: jax.Array) -> Any:
    """A context in which matmuls keep their inputs' precision.

    Args:
        x: Any JAX array. It is there for the other frameworks' sake.
    """
    return jax.default_matmul_precision("highest")


def wide_einsum(subscripts: str, a: jax.Array, b: jax.Array, dtype: Any = None) -> jax.Array:
    """Einsum of two arrays that accumulates in f32 or wider, and multiplies f32 inputs at full precision.

    Asking for the f32 result is also what makes XLA use a CPU's bf16 instructions.

    Args:
        subscripts: As in `jnp.einsum`.
        a: The first operand.
        b: The second operand.
        dtype: The result's. By default it is the accumulator's.
    """
    wide = jnp.promote_types(a.dtype, jnp.float32)
    precision = "highest" if a.dtype == wide else "default"
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype or wide)


def gemm(a: jax.Array, b: jax.Array, form: str = "nn") -> jax.Array:
    """Matmul of two matrices on one device, as `wide_einsum`. As in BLAS, a "t" in the form transposes that operand.

    On a GPU the result has their dtype, since XLA would write a wider one out before it downcast it. On a CPU, XLA
    computes a bf16 matmul in f32 if it follows a `.T`, or if it sums along the first axis of `a`.
    """
    if form != "tn" or not is_bf16_on_a_cpu(a):
        dtype = a.dtype if has_f32_output_matmul(device_kind(a)) else None
        return wide_einsum(_GEMM_SUBSCRIPTS[form], a, b, dtype)
    # Flat, the transpose must be written out. The last barrier keeps XLA from folding a later one into the matmul,
    # which it would then fail to run.
    transposed = jax.lax.optimization_barrier(a.T.reshape(-1)).reshape(a.shape[::-1])
    result: jax.Array = jax.lax.optimization_barrier(gemm(transposed, b))
    return result


def gemm_as(dtype: Any, a: jax.Array, b: jax.Array, form: str = "nn") -> jax.Array:
    if has_f32_output_matmul(device_kind(a)) and dtype != a.dtype:
        return wide_einsum(_GEMM_SUBSCRIPTS[form], a, b).astype(dtype)
    return gemm(a, b, form).astype(dtype)


def gemm_add(total: jax.Array | None, a: jax.Array, b: jax.Array, form: str = "nn") -> jax.Array:
    return gemm(a, b, form) if total is None else total + gemm(a, b, form)


def is_bf16_on_a_cpu(x: Any) -> bool:
    """Whether an array is in bf16 and on a CPU, where XLA needs several workarounds.

    Args:
        x: An array, which may be traced.
    """
    return bool(x.dtype == jnp.bfloat16) and device_kind(x) == "cpu"


def add_dependency(x: jax.Array, array: jax.Array) -> jax.Array:
    """Add a false data dependency, so that on a CPU XLA cannot use an array before it has computed another.

    Args:
        x: What must be computed first. Its values do not matter.
        array: The array whose values are returned.
    """
    is_split = any(jax.typeof(x).sharding.spec)  # Over an explicit mesh, where no single element can be taken.
    if is_concrete(x) or not x.size or is_split or device_kind(x) != "cpu":
        return array
    element = stop_gradient(x)[(0,) * x.ndim]
    never = _in_any_example((element > 1) & (element < 0))
    return jnp.where(never, jnp.zeros_like(array), array)


@jax.custom_batching.custom_vmap
def _in_any_example(flag: jax.Array) -> jax.Array:
    """One flag for all examples that `vmap` maps over, or each would get its own dense weight."""
    return flag


@_in_any_example.def_vmap
def _over_examples(size: int, mapped: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_example(jnp.any(flags)), False


def named_as_bits(x: jax.Array, name: str) -> jax.Array:
    """`checkpoint_name`, for the forward rule of a `custom_vjp`. A policy then saves bf16 as `bf16_as_bits` would.

    Args:
        x: The array to name. No gradient may need to pass through the result.
        name: By which a policy of `jax.checkpoint` knows it.
    """
    if not is_bf16_on_a_cpu(x):
        named: jax.Array = checkpoint_name(x, name)
        return named
    bits = checkpoint_name(jax.lax.bitcast_convert_type(x, jnp.uint16), name)
    return jax.lax.bitcast_convert_type(bits, jnp.bfloat16)


class _Bits(NamedTuple):
    value: jax.Array


def bf16_as_bits(tree: Any) -> Any:
    """Bitcast bf16 activations or caches to integers on a CPU, for a scan over layers to carry or save.

    There XLA rewrites a whole stack of bf16 to change one slice, so that a step would grow with the square of the
    depth. It writes integers in place. `bf16_from_bits` is the inverse.

    Args:
        tree: A pytree of arrays. Matrices are left alone: they may be weights, which the scan has already.
    """

    def to_bits(x: Any) -> Any:
        if x.ndim > 2 and is_bf16_on_a_cpu(x):
            return _Bits(jax.lax.bitcast_convert_type(x, jnp.uint16))
        return x

    return jax.tree.map(to_bits, tree)


def bf16_from_bits(tree: Any) -> Any:
    """Bitcast back to bf16 what `bf16_as_bits` has turned into integers.

    Args:
        tree: A pytree that `bf16_as_bits` returned.
    """

    def from_bits(x: Any) -> Any:
        return jax.lax.bitcast_convert_type(x.value, jnp.bfloat16) if isinstance(x, _Bits) else x

    return jax.tree.map(from_bits, tree, is_leaf=lambda x: isinstance(x, _Bits))
