"""Calls a kernel, whose arrays go by name, on a TPU or in the interpreter."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from meshwright.arrays.jax import device_kind, match_varying_axes
from meshwright_kernels_tpu.blocks import rounded_up

_MIB = 2**20
#: Each of a kernel's arrays, by name. One that was not given is None.
Refs = SimpleNamespace


def is_interpreted(x: Array) -> bool:
    return device_kind(x) != "tpu"


def generation(x: Array) -> int:
    """The TPU's generation, as in 5 for v5e and v5p. The interpreter plays 5."""
    return 5 if is_interpreted(x) else int(pltpu.get_tpu_info().generation)


def vmem_budget(x: Array) -> int:
    """The bytes of this generation's VMEM that a kernel may take. XLA keeps its own arrays in the rest."""
    capacity = 16 * _MIB if is_interpreted(x) else pltpu.get_tpu_info().vmem_capacity_bytes
    return int(max(15 * _MIB, capacity * 3 // 4))


def launch(
    kernel: Callable[[Refs], None],
    name: str,
    *,
    parallel: Sequence[Any],
    in_order: Sequence[Any],
    scalars: Mapping[str, Array],
    inputs: Mapping[str, tuple[Array, pl.BlockSpec] | None],
    outputs: Mapping[str, tuple[Any, pl.BlockSpec] | None],
    scratch: Mapping[str, tuple[int, ...]],
    operations: int,
) -> dict[str, Array]:
    """Run a kernel through `pallas_call`, and return its outputs by name.

    Args:
        kernel: Gets a ref for each scalar, input, output and scratch array, under its name.
        name: The kernel's name in profiles, after "meshwright_".
        parallel: The grid's first axes, which cores may share.
        in_order: The grid's other axes, which run in order.
        scalars: Arrays for scalar memory. Index maps get the grid's indices, and then these.
        inputs: Each array, with its blocks.
        outputs: Each shape and dtype, or an array whose values stay wherever no block is written, with its blocks.
        scratch: The shapes of f32 arrays in VMEM.
        operations: The FLOPs, for XLA's cost estimate.
    """
    present_inputs = {key: pair for key, pair in inputs.items() if pair}
    present_outputs = {key: pair for key, pair in outputs.items() if pair}
    initial_values = {key: x for key, (x, _) in present_outputs.items() if isinstance(x, Array)}
    names = [*scalars, *present_inputs, *(f"former_{key}" for key in initial_values), *present_outputs, *scratch]
    arrays = [*scalars.values(), *(x for x, _ in present_inputs.values()), *initial_values.values()]
    arrays = match_varying_axes(arrays, arrays)
    first = next(iter(present_inputs.values()))[0]
    varying = jax.typeof(arrays[0]).manual_axis_type
    shapes: list[Any] = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varying) for x, _ in present_outputs.values()
    ]
    absent = dict.fromkeys([*inputs, *outputs])
    call = pl.pallas_call(
        lambda *refs: kernel(Refs(**absent | dict(zip(names, refs, strict=True)))),
        shapes,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(*parallel, *in_order),
            in_specs=[
                *(spec for _, spec in present_inputs.values()),
                *[pl.BlockSpec(memory_space=pl.ANY)] * len(initial_values),
            ],
            out_specs=[spec for _, spec in present_outputs.values()],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch.values()],
        ),
        input_output_aliases={names.index(f"former_{key}"): list(present_outputs).index(key) for key in initial_values},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=[pltpu.PARALLEL] * len(parallel) + [pltpu.ARBITRARY] * len(in_order),
            vmem_limit_bytes=vmem_budget(first),
        ),
        # With this, XLA knows how much traffic it can hide behind the kernel.
        cost_estimate=pl.CostEstimate(
            flops=operations,
            transcendentals=0,
            bytes_accessed=sum(x.size * x.dtype.itemsize for x in (*arrays, *shapes)),
        ),
        interpret=is_interpreted(first),
        name=f"meshwright_{name}",
    )
    return dict(zip(present_outputs, call(*arrays), strict=True))


def dot(a: Array, b: Array, contracted: tuple[int, int] = (1, 0)) -> Array:
    """A matmul that contracts one axis of each, with an f32 result. Inputs in f32 keep their full precision."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = ((contracted[:1], contracted[1:]), ((), ()))
    return lax.dot_general(a, b, axes, precision=precision, preferred_element_type=jnp.float32)


def clear(ref: Any) -> None:
    """Fill a matrix with zeros, in a loop whose code does not grow with it."""
    rows = math.gcd(ref.shape[0], 32) if ref.shape[0] % 8 == 0 else ref.shape[0]

    @pl.loop(0, ref.shape[0], step=rows)
    def _(start: Any) -> None:
        chunk = pl.ds(pl.multiple_of(start, rows), rows) if rows < ref.shape[0] else slice(None)
        ref[chunk] = jnp.zeros((rows, ref.shape[1]), ref.dtype)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def padded(x: Array, *blocks: int, mode: str = "constant") -> Array:
    """Pad the last axes to multiples of these block sizes."""
    sizes = zip(x.shape, (1,) * (x.ndim - len(blocks)) + blocks, strict=True)
    return jnp.pad(x, [(0, rounded_up(size, block) - size) for size, block in sizes], mode=mode)
