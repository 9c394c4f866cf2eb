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
    return 5 if is_interpreted(x) else int(pltpu.get_tpu_info().generation)


def vmem_room(x: Array) -> int:
    """What a kernel may take of this generation's VMEM. XLA keeps its own arrays in the rest."""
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
    """The grid has the `parallel` axes and then those `in_order`. Index maps get its indices, and then the scalars.

    An output is a shape and dtype, or an array whose values stay wherever no block is written. Scratch is f32.
    """
    given = {key: pair for key, pair in inputs.items() if pair}
    made = {key: pair for key, pair in outputs.items() if pair}
    kept = {key: x for key, (x, _) in made.items() if isinstance(x, Array)}
    names = [*scalars, *given, *(f"former_{key}" for key in kept), *made, *scratch]
    arrays = [*scalars.values(), *(x for x, _ in given.values()), *kept.values()]
    arrays = match_varying_axes(arrays, arrays)
    first = next(iter(given.values()))[0]
    varying = jax.typeof(arrays[0]).manual_axis_type
    shapes: list[Any] = [jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varying) for x, _ in made.values()]
    absent = dict.fromkeys([*inputs, *outputs])
    call = pl.pallas_call(
        lambda *refs: kernel(Refs(**absent | dict(zip(names, refs, strict=True)))),
        shapes,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(*parallel, *in_order),
            in_specs=[*(spec for _, spec in given.values()), *[pl.BlockSpec(memory_space=pl.ANY)] * len(kept)],
            out_specs=[spec for _, spec in made.values()],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch.values()],
        ),
        input_output_aliases={names.index(f"former_{key}"): list(made).index(key) for key in kept},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=[pltpu.PARALLEL] * len(parallel) + [pltpu.ARBITRARY] * len(in_order),
            vmem_limit_bytes=vmem_room(first),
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
    return dict(zip(made, call(*arrays), strict=True))


def dot(a: Array, b: Array, summed: tuple[int, int] = (1, 0)) -> Array:
    """Over an axis of each, in f32. Products of f32 are taken in full."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = ((summed[:1], summed[1:]), ((), ()))
    return lax.dot_general(a, b, axes, precision=precision, preferred_element_type=jnp.float32)


def clear(ref: Any) -> None:
    """Fill a matrix with zeros, in a loop whose code does not grow with it."""
    rows = math.gcd(ref.shape[0], 32) if ref.shape[0] % 8 == 0 else ref.shape[0]

    @pl.loop(0, ref.shape[0], step=rows)
    def _(start: Any) -> None:
        place = pl.ds(pl.multiple_of(start, rows), rows) if rows < ref.shape[0] else slice(None)
        ref[place] = jnp.zeros((rows, ref.shape[1]), ref.dtype)


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def padded(x: Array, *blocks: int, mode: str = "constant") -> Array:
    """With its last axes filled up to whole blocks."""
    sizes = zip(x.shape, (1,) * (x.ndim - len(blocks)) + blocks, strict=True)
    return jnp.pad(x, [(0, rounded_up(size, block) - size) for size, block in sizes], mode=mode)
