"""The JAX backend. It launches through XLA's foreign function interface, in XLA's own threads."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from meshwright.arrays.jax import add_dependency, match_varying_axes
from meshwright_kernels_cpu.launching import Output, rows_of
from meshwright_kernels_cpu.library import instruction_set, library

jax.ffi.register_ffi_target("meshwright_cpu", jax.ffi.pycapsule(library().meshwright_xla), platform="cpu")


def run(kernel: str, inputs: Sequence[Any], outputs: Sequence[Output | None], numbers: Any, as_rows: bool) -> list[Any]:
    kernel_shape: Any = rows_of if as_rows else tuple
    operands = [x.reshape(kernel_shape(x.shape)) for x in inputs if x is not None]
    if not inputs[0].size:
        return [None if output is None else jnp.zeros(output.shape, output.dtype) for output in outputs]
    present_outputs = [output for output in outputs if output is not None]
    presence_bits = sum(1 << index for index, x in enumerate((*inputs, *outputs)) if x is not None)
    aliases = {
        output.overwrites: index
        for index, output in enumerate(present_outputs)
        if output.overwrites is not None and inputs[output.overwrites].dtype == output.dtype
    }
    shapes = [jax.ShapeDtypeStruct(kernel_shape(output.shape), output.dtype) for output in present_outputs]
    function = jax.ffi.ffi_call("meshwright_cpu", shapes, vmap_method="sequential", input_output_aliases=aliases)
    attributes = {"kernel": kernel, "numbers": np.array([instruction_set(), presence_bits, *numbers], np.float64)}
    results = function(*match_varying_axes(operands, operands), **attributes)
    remaining = iter(match_varying_axes(results, operands))
    return [None if output is None else next(remaining).reshape(output.shape) for output in outputs]


def weighted_sum(x: Array, a: Array, y: Array, b: Array) -> Array:
    return a * x + b * y


def scan_chunks(body: Callable[..., Any], carry: Any, arrays: Sequence[Any], size: int) -> tuple[Any, list[Any]]:
    length = len(arrays[0])
    if length <= size:
        return body(carry, 0, *arrays)  # type: ignore[no-any-return]

    def run_chunk(carry: Any, start: Any, chunk_size: int = size) -> Any:
        chunks = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, chunk_size), list(arrays))
        return body(carry, start, *chunks)

    def step(index: Any, state: Any, chunk_size: int = size) -> Any:
        carry, outputs = state
        start = index * size
        carry, chunks = run_chunk(carry, start, chunk_size)
        outputs = jax.tree.map(lambda x, chunk: lax.dynamic_update_slice_in_dim(x, chunk, start, 0), outputs, chunks)
        return carry, outputs

    steps, remainder = divmod(length, size)
    shapes = jax.eval_shape(run_chunk, carry, 0)
    outputs = jax.tree.map(lambda x: jnp.zeros((length, *x.shape[1:]), x.dtype), shapes[1])
    state = lax.fori_loop(0, steps, step, _varying_as((carry, outputs), shapes))
    return step(steps, state, remainder) if remainder else state  # type: ignore[no-any-return]


def skip_if(is_idle: Callable[[], Any], work: Callable[[], Any], idle_result: Any) -> Any:
    if jax.sharding.get_abstract_mesh().manual_axes:
        idle_result = _varying_as(idle_result, jax.eval_shape(work))
    return lax.cond(is_idle(), lambda: idle_result, work)


def _varying_as(tree: Any, shapes: Any) -> Any:
    """Inside a `shard_map` that checks, a loop's carry must vary from the start as it will later."""

    def marked(x: Array, shape: Any) -> Any:
        missing = jax.typeof(shape).manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(marked, tree, shapes)


def schedule_after(x: Array, weight: Any) -> Any:
    """Without this, XLA would keep the dense weight of the forward pass, or dequantize every weight early."""
    codes, scales, table = lax.optimization_barrier((x, weight))[1]
    if table is None:
        return codes, add_dependency(x, scales), None
    return codes, scales, add_dependency(x, table)
