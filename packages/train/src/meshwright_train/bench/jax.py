"""What the benchmarks ask of JAX's device."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax


def device_peak() -> int | None:
    peak: int | None = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return peak


def rest() -> None:
    """JAX cannot give back the memory that it has taken."""


def wait() -> None:
    jax.block_until_ready(jax.live_arrays())


def launches(step: Callable[[], Any]) -> Iterator[tuple[str, float]]:
    """The name and the seconds of each kernel that runs on a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            step()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for plane in profile.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:") and line.name.startswith("Stream"):
                yield from ((event.name, event.duration_ns / 1e9) for event in line.events)
