"""The JAX backend. It launches through jax-triton on a GPU, and through a callback into the interpreter on a CPU."""

import logging
import math
import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright import UsageError
from meshwright.arrays.jax import compiler_options, device_kind, match_varying_axes
from meshwright.errors import summary
from meshwright.installing import how_to_install
from meshwright.kernels.timing import on_new_thread, wall_seconds
from meshwright_kernels_gpu.chips import INTERPRETED, Chip
from meshwright_kernels_gpu.launching import Launch, Strided, chip_at, mode
from meshwright_kernels_gpu.launching.jax.ffi import capturable

_log = logging.getLogger("meshwright.triton")
_logged: set[str] = set()
_REPEATS = 8

as_constant = int  # Every keyword is a constant.


def describe_chip(index: int) -> Chip:
    device = jax.local_devices(backend="gpu")[index]
    version = str(device.compute_capability)
    name = version.partition(":")[0] if version.startswith("gfx") else f"sm_{version.replace('.', '')}"
    return Chip(name, device.device_kind, device.core_count)


def chip_of(x: jax.Array) -> Chip:
    return chip_at("jax", 0) if device_kind(x) == "cuda" else INTERPRETED


def with_strides(x: jax.Array) -> tuple[jax.Array, tuple[int, ...]]:
    return x, tuple(math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))


def run(call: Launch, first: jax.Array) -> list[jax.Array]:
    inputs = [x.array if isinstance(x, Strided) else x for x in call.inputs]
    return match_varying_axes(_run(call, inputs, first), inputs)


def _run(call: Launch, inputs: list[Any], first: jax.Array) -> list[jax.Array]:
    outputs = [jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype)) for shape, dtype, _ in call.outputs]
    if not callable(call.grid) and 0 in call.grid:
        return [jnp.zeros(output.shape, output.dtype) for output in outputs]
    arrays = [x for x in inputs if isinstance(x, jax.Array)]
    if mode.target is None and device_kind(first) != "cuda":
        numbers = [None if isinstance(x, jax.Array) else x for x in inputs]
        call_without_arrays = Launch(call.kernel, numbers, call.outputs, call.grid, call.keywords)
        callback = partial(_interpret, call_without_arrays, outputs)
        return list(jax.pure_callback(callback, outputs, *arrays, vmap_method="sequential"))
    chip = mode.target or chip_of(first)
    if _log.isEnabledFor(logging.DEBUG):
        _log_once(f"{call.name} for {chip.name} with {call.keywords}")

    def on_gpu(*arrays: jax.Array) -> Any:
        remaining = iter(arrays)
        arguments = [next(remaining) if isinstance(x, jax.Array) else _as_scalar(x) for x in inputs]
        return _jax_triton().triton_call(
            *arguments,
            kernel=call.kernel,
            out_shape=outputs,
            grid=call.grid,
            name=call.name,
            zeroed_outputs=tuple(output_index for output_index, output in enumerate(call.outputs) if output.zeroed),
            input_output_aliases={source: output_index for output_index, source in call.reused.items()},
            compute_capability=chip.capability or None,
            **call.keywords,
        )

    launch = partial(capturable, on_gpu, outputs) if chip.capability else on_gpu
    return list(jax.custom_batching.sequential_vmap(launch)(*arrays))


def _as_scalar(x: Any) -> Any:
    """jax-triton would pass a Python float as an f64."""
    return np.float32(x) if type(x) is float else x


def _log_once(description: str) -> None:
    if description not in _logged:
        _logged.add(description)
        _log.debug("Compiling %s.", description)


def can_time(x: jax.Array) -> bool:
    """Only in one process: several that measured differently would compile different programs, and deadlock."""
    return mode.target is None and device_kind(x) == "cuda" and jax.process_count() == 1


def seconds(function: Callable[..., Any], arrays: tuple[Any, ...]) -> float:
    """Time it on arrays of the same shapes, since these may be tracers: floats are random, and integers zero."""
    specs = [None if x is None else (x.shape, x.dtype) for x in arrays]

    def make_input(shape: tuple[int, ...], dtype: Any) -> jax.Array:
        if jnp.issubdtype(dtype, jnp.floating):
            return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16).astype(dtype)
        return jnp.zeros(shape, dtype)

    def repeatedly(*inputs: Any) -> list[Any]:
        """To start a program takes the host longer than many a kernel runs."""
        samples = []
        for _ in range(_REPEATS):
            # The barrier keeps XLA from merging the calls.
            inputs, results = jax.lax.optimization_barrier((inputs, function(*inputs)))
            samples += [x.ravel()[:1] for x in jax.tree.leaves(results)]
        return samples

    def measure() -> float:
        program = jax.jit(repeatedly, compiler_options=compiler_options(jax.default_backend()))
        inputs = [None if spec is None else make_input(*spec) for spec in specs]
        call = partial(program, *inputs)
        return wall_seconds(call, jax.block_until_ready, calls=3) / _REPEATS

    return on_new_thread(measure)


@cache
def _jax_triton() -> Any:
    cache_folder = os.environ.get("TRITON_CACHE_DIR")
    try:
        return import_module("jax_triton")
    except ImportError as error:
        raise UsageError(
            f"JAX needs jax-triton and its own GPU support, such as jax[cuda13] ({summary(error)}). "
            f"{how_to_install('jax', 'jax_triton')}"
        ) from error
    finally:  # It blanks the variable, and PyTorch's kernels would lose their cache.
        os.environ.pop("TRITON_CACHE_DIR", None)
        if cache_folder is not None:
            os.environ["TRITON_CACHE_DIR"] = cache_folder


def _interpret(call: Launch, shapes: list[Any], *arrays: Any) -> list[Any]:
    from meshwright_kernels_gpu.launching.interpreter import Memory, interpret

    def memory(x: Any) -> Memory:
        return Memory(x.ctypes.data, x.nbytes, x.dtype.name)

    host_arrays = [np.asarray(x, order="C") for x in arrays]
    results = [np.zeros(output.shape, output.dtype) for output in shapes]
    remaining = iter(host_arrays)
    inputs = [memory(next(remaining)) if x is None else x for x in call.inputs]
    interpret(call, inputs, list(map(memory, results)), constants=True)
    return results
