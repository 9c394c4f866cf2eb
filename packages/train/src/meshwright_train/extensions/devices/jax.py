"""JAX's devices."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from meshwright.modules.jax import has_bf16

NAME = "jax"
annotate = jax.profiler.TraceAnnotation


def whole(x: Any) -> Any:
    return x


def device_of(x: Any) -> Any:
    return min(x.sharding.addressable_devices, key=lambda device: device.id)


def peak_memory(device: Any) -> int | None:
    peak: int | None = (device.memory_stats() or {}).get("peak_bytes_in_use")
    return peak


def squaring(device: Any, size: int) -> Callable[[], Any]:
    """Multiplies two such matrices in the fastest float, and waits."""
    x = jnp.ones((size, size), jnp.bfloat16 if has_bf16(device) else jnp.float32, device=device)
    return lambda: jnp.matmul(x, x, preferred_element_type=jnp.float32).block_until_ready()


def profiling(folder: Path, name: str) -> Any:
    return jax.profiler.trace(folder / name, create_perfetto_trace=True)
