"""Checks the kernels on this TPU, measures its ceilings, and times the kernels beside their peers."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from meshwright import UsageError
from meshwright.kernels.timing import wall_seconds
from meshwright.testing.benchmarks import Workload, check_ops, time_workloads
from meshwright_kernels_tpu.bench.jax.programs import Sizes, programs

_PEERS = {"attention": ("splash", "portable"), "decode_attention": ("reference",)}
_seconds = partial(wall_seconds, wait=jax.block_until_ready)


def measure(ops: Sequence[str]) -> dict[str, Any]:
    if jax.default_backend() != "tpu":
        raise UsageError("JAX finds no TPU to time the kernels on. With --compile, they are compiled without one.")
    return {"device": jax.devices()[0].device_kind} | check_ops(ops, "pallas", "jax") | times(ops, Sizes())


def times(ops: Sequence[str], sizes: Sizes) -> dict[str, Any]:
    square = jnp.ones((sizes.width,) * 2, jnp.bfloat16)
    product = jax.jit(jnp.matmul)
    copy = jax.jit(jnp.negative)
    ceilings = {
        "operations": 2 * sizes.width**3 / _seconds(lambda: product(square, square)),
        "bytes": 2 * square.nbytes / _seconds(lambda: copy(square)),
    }
    return time_workloads(_workloads(ops, sizes), ceilings, _seconds)


def _workloads(ops: Sequence[str], sizes: Sizes) -> Iterator[Workload]:
    for program in (each for op in ops for each in programs(op, sizes, "bfloat16") if each.operations):
        arrays = jax.jit(program.arrays)()
        peers = _PEERS.get(program.op, ("portable",))
        # Attention has two products forward and five backward. A linear layer has one more for each gradient.
        passes = 3.5 if program.op == "attention" else 1 + len(program.trained)
        yield Workload(
            program.name + ", with backward" * bool(program.trained),
            partial(program.function("pallas"), arrays),
            {name: partial(program.function(name), arrays) for name in peers},
            passes * program.operations,
            sum(x.nbytes for x in jax.tree.leaves(arrays)),
        )
