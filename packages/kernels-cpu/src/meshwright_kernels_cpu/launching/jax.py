"""Launches through XLA's foreign function interface, in XLA's own threads, and takes the products and loops between."""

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
    seen: Any = rows_of if as_rows else tuple
    given = [x.reshape(seen(x.shape)) for x in inputs if x is not None]
    wanted = [it for it in outputs if it]
    if not inputs[0].size:
        return [it and jnp.zeros(it.shape, it.dtype) for it in outputs]
    present = sum(1 << place for place, x in enumerate((*inputs, *outputs)) if x is not None)
    aliases = {it.over: i for i, it in enumerate(wanted) if it.over is not None and inputs[it.over].dtype == it.dtype}
    shapes = [jax.ShapeDtypeStruct(seen(it.shape), it.dtype) for it in wanted]
    function = jax.ffi.ffi_call("meshwright_cpu", shapes, vmap_method="sequential", input_output_aliases=aliases)
    attributes = {"kernel": kernel, "numbers": np.array([instruction_set(), present, *numbers], np.float64)}
    results = iter(match_varying_axes(function(*match_varying_axes(given, given), **attributes), given))
    return [it and next(results).reshape(it.shape) for it in outputs]


def blended(x: Array, a: Array, y: Array, b: Array) -> Array:
    return a * x + b * y


def fold(body: Callable[..., Any], carry: Any, arrays: Sequence[Any], size: int) -> tuple[Any, list[Any]]:
    """Calls `body(carry, start, *slices)` along the arrays, and joins the slices that it returns with its carry."""
    steps, left = divmod(len(arrays[0]), size)
    if len(arrays[0]) <= size:
        return body(carry, 0, *arrays)  # type: ignore[no-any-return]

    def sliced(carry: Any, start: Any, size: int = size) -> Any:
        return body(carry, start, *jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), list(arrays)))

    def step(number: Any, both: Any, size: int = size, stride: int = size) -> Any:
        carry, parts = sliced(both[0], start := number * stride, size)
        return carry, jax.tree.map(lambda x, part: lax.dynamic_update_slice_in_dim(x, part, start, 0), both[1], parts)

    shapes = jax.eval_shape(sliced, carry, 0)
    wholes = jax.tree.map(lambda x: jnp.zeros((len(arrays[0]), *x.shape[1:]), x.dtype), shapes[1])
    both = lax.fori_loop(0, steps, step, _varying_as((carry, wholes), shapes))
    return step(steps, both, left) if left else both  # type: ignore[no-any-return]


def unless(is_idle: Callable[[], Any], work: Callable[[], Any], idle: Any) -> Any:
    if jax.sharding.get_abstract_mesh().manual_axes:
        idle = _varying_as(idle, jax.eval_shape(work))
    return lax.cond(is_idle(), lambda: idle, work)


def _varying_as(tree: Any, shapes: Any) -> Any:
    """Inside a `shard_map` that checks, a loop's carry must vary from the start as it will later."""

    def marked(x: Array, shape: Any) -> Any:
        missing = jax.typeof(shape).manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(marked, tree, shapes)


def after(x: Array, arrays: Any) -> Any:
    """Otherwise XLA would keep the dense weight of the forward pass, or expand every weight early."""
    codes, scales, table = lax.optimization_barrier((x, arrays))[1]
    return (codes, add_dependency(x, scales), None) if table is None else (codes, scales, add_dependency(x, table))
