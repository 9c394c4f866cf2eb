"""Runs a sample forward and backward in JAX, under jit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.arrays.jax import compiler_options
from meshwright.kernels.comparison import cotangent
from meshwright.modules.jax import find_device

to_numpy = np.asarray
wait = jax.block_until_ready


@contextmanager
def placing(device: str) -> Iterator[Callable[..., jax.Array]]:
    with jax.default_device(find_device(device)):
        yield jnp.asarray


def hardware(device: str) -> str | None:
    target = find_device(device)
    # On a CPU times mean nothing, and processes that measured differently would compile different programs.
    if target.platform == "cpu" or jax.process_count() > 1:
        return None
    return f"{target.device_kind}, JAX {jax.__version__}"


def traced(call: Callable[..., Any], *inputs: jax.Array) -> list[tuple[str, Any]]:
    return [("jax.jit", jax.jit(call)(*inputs))]


def with_gradients(call: Callable[..., tuple[jax.Array, ...]], inputs: list[jax.Array]) -> Callable[[], Any]:
    def forward_backward(inputs: list[jax.Array], cotangents: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        results, pull_back = jax.vjp(call, *inputs)
        return (*results, *pull_back(cotangents))

    cotangents = tuple(jnp.asarray(cotangent(y.shape), y.dtype) for y in jax.eval_shape(call, *inputs))
    options = compiler_options(next(iter(cotangents[0].devices())).platform) if cotangents else {}
    # The sample's other arrays are constants, and XLA takes up to a minute to dequantize one while it compiles.
    options = options | {"xla_disable_hlo_passes": "constant_folding"}
    return partial(jax.jit(forward_backward, compiler_options=options), inputs, cotangents)
