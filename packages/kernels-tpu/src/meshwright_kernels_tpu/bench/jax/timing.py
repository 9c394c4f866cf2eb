"""Checks the kernels on this TPU, measures its ceilings, and times the kernels beside their baselines."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from meshwright import UsageError
from meshwright.kernels.timing import wall_seconds
from meshwright.testing.benchmarks import Workload, check_ops, time_workloads
from meshwright_kernels_tpu.bench.jax.programs import Sizes, programs

_BASELINES = {"attention": ("splash", "portable"), "decode_attention": ("reference",)}
_seconds = partial(wall_seconds, wait=jax.block_until_ready)


def measure(ops: Sequence[str]) -> dict[str, Any]:
    if jax.default_backend() != "tpu":
        raise UsageError("JAX finds no TPU to time the kernels on. With --compile, they are compiled without one.")
    return {"device": jax.devices()[0].device_kind} | check_ops(ops, "pallas", "jax") | times(ops, Sizes())


def times(ops: Sequence[str], sizes: Sizes) -> dict[str, Any]:
    square = jnp.ones((sizes.width,) * 2, jnp.bfloat16)
    matmul = jax.jit(jnp.matmul)
    copy = jax.jit(jnp.negative)
    ceilings = {
        "operations": 2 * sizes.width**3 / _seconds(lambda: matmul(square, square)),
        "bytes": 2 * square.nbytes / _seconds(lambda: copy(square)),
    }
    return time_workloads(_workloads(ops, sizes), ceilings, _seconds)


def _workloads(ops: Sequence[str], sizes: Sizes) -> Iterator[Workload]:
    timed = [program for op in ops for program in programs(op, sizes, "bfloat16") if program.operations]
    for program in timed:
        arrays = jax.jit(program.arrays)()
        baselines = _BASELINES.get(program.op, ("portable",))
        # Attention has two matmuls forward and five backward. A linear layer has one more for each gradient.
        flops_factor = 3.5 if program.op == "attention" else 1 + len(program.trained)
        yield Workload(
            f"{program.name}, with backward" if program.trained else program.name,
            partial(program.function("pallas"), arrays),
            {name: partial(program.function(name), arrays) for name in baselines},
            flops_factor * program.operations,
            sum(x.nbytes for x in jax.tree.leaves(arrays)),
        )
