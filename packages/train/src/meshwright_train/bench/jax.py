"""The benchmarks' `Backend` for JAX."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax


def peak_device_bytes() -> int | None:
    statistics = jax.local_devices()[0].memory_stats() or {}
    peak: int | None = statistics.get("peak_bytes_in_use")
    return peak


def release_memory() -> None:
    """JAX cannot give back the memory that it has taken."""


def synchronize() -> None:
    jax.block_until_ready(jax.live_arrays())


def kernel_launches(step: Callable[[], Any]) -> Iterator[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            step()
        trace_file = next(Path(folder).rglob("*.xplane.pb"))
        profile = jax.profiler.ProfileData.from_file(str(trace_file))
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:") and line.name.startswith("Stream"):
                yield from ((event.name, event.duration_ns / 1e9) for event in line.events)
