"""What extensions ask of JAX's devices."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.modules.jax import has_bf16

NAME = "jax"
annotate = jax.profiler.TraceAnnotation


def full_array(x: Any) -> Any:
    return x


def device_of(x: Any) -> Any:
    return min(x.sharding.addressable_devices, key=lambda device: device.id)


def peak_memory(device: Any) -> int | None:
    statistics: dict[str, int] = device.memory_stats() or {}
    return statistics.get("peak_bytes_in_use")


def matmul_benchmark(device: Any, size: int) -> Callable[[], Any]:
    dtype = jnp.bfloat16 if has_bf16(device) else jnp.float32
    x = jnp.ones((size, size), dtype, device=device)
    return lambda: jnp.matmul(x, x, preferred_element_type=jnp.float32).block_until_ready()


def profile(folder: Path, name: str) -> Any:
    return jax.profiler.trace(folder / name, create_perfetto_trace=True)
