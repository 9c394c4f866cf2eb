"""The implementations that `bench quantize` compares, and how they are measured."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import ml_dtypes
import numpy as np

import meshwright as mw
from meshwright.arrays import Array

#: The library that ours is compared with.
BASELINE = "bitsandbytes"
#: Writing 5 to this file makes Linux forget the process's peak memory.
PEAK_RESET = "/proc/self/clear_refs"


@dataclass(frozen=True)
class Workload:
    """The weight to quantize."""

    rows: int
    columns: int
    dtype: str

    @property
    def bytes(self) -> int:
        return self.rows * self.columns * (4 if self.dtype == "float32" else 2)

    def implementation(self, name: str) -> Callable[[], tuple[Array, Array]]:
        """A function that quantizes the weight and waits for its codes and scales. `name` is a framework, or the
        baseline.
        """
        weight = self._weight(name)

        def ours() -> tuple[Array, Array]:
            quantized = mw.quantize(weight, "nf4")
            return np.asarray(quantized.codes), np.asarray(quantized.scales)

        def baseline() -> tuple[Array, Array]:
            functional = import_module("bitsandbytes.functional")
            codes, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
            return codes.numpy(), state.absmax.numpy()

        return baseline if name == BASELINE else ours

    def _weight(self, name: str) -> Array:
        values = np.random.default_rng(0).standard_normal((self.rows, self.columns), np.float32)
        if name == "numpy":
            return values.astype(getattr(ml_dtypes, self.dtype, np.float32))
        if name == "jax":
            jax = import_module("jax")
            return jax.device_put(values, jax.devices("cpu")[0]).astype(self.dtype).block_until_ready()
        torch = import_module("torch")
        return torch.from_numpy(values).to(getattr(torch, self.dtype))


def time_in_turns(workload: Workload, names: list[str], rounds: int) -> dict[str, list[float]]:
    """Each implementation's seconds in every round, after a first call that must agree with the baseline."""
    implementations = {name: workload.implementation(name) for name in names}
    expected = implementations[BASELINE]()
    for name, quantize in implementations.items():
        # A value within rounding of a boundary may fall to either side.
        if any(np.mean(a.ravel() != b.ravel()) > 1e-4 for a, b in zip(quantize(), expected, strict=True)):
            raise mw.MeshwrightError(f"With {name}, the codes or scales are not those of {BASELINE}.")
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name, quantize in implementations.items():
            start = time.perf_counter()
            quantize()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def extra_bytes(workload: Workload, name: str) -> int:
    """How far resident memory rises, the result included. What a first call compiles does not count."""
    quantize = workload.implementation(name)
    quantize()
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # Memory that glibc has kept would be used again unseen.
        libc.malloc_trim(0)
    Path(PEAK_RESET).write_text("5")
    before = _peak_resident_bytes()
    quantize()
    return _peak_resident_bytes() - before


def _peak_resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
