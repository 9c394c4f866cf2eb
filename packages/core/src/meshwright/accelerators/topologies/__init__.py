"""TPU topologies, for ahead-of-time compilation: libtpu compiles for a slice that this machine does not have."""

import atexit
import math
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec

from meshwright.errors import UsageError
from meshwright.installing import how_to_install

__all__ = ["GENERATIONS", "Topology", "compile_offline"]

#: By TPU generation, the number of axes of a slice.
GENERATIONS = {"v4": 3, "v5e": 2, "v5p": 3, "v6e": 2}
# Without these, libtpu asks a cloud's metadata server what machine it is on, and reports to it.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    # It takes no chip, so it need not be alone.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


@dataclass(frozen=True)
class Topology:
    """A TPU topology: one or more slices of one generation and shape.

    Attributes:
        generation: A key of `GENERATIONS`, such as "v5e".
        shape: The number of chips along each axis of a slice.
        slices: The number of slices.

    >>> Topology.parse("v5e:4x4", slices=2).devices
    32
    """

    generation: str
    shape: tuple[int, ...]
    slices: int = 1

    @classmethod
    def parse(cls, name: str, slices: int = 1) -> "Topology":
        """Parse a topology's name, or raise a `UsageError`.

        Args:
            name: The generation and the shape, such as "v5e:4x4".
            slices: The number of slices.
        """
        generation, _, shape = name.lower().partition(":")
        axes = GENERATIONS.get(generation, 0)
        shape_pattern = "x".join([r"[1-9][0-9]{0,2}"] * axes)
        if not axes or not re.fullmatch(shape_pattern, shape):
            raise UsageError(f"{name!r} is no TPU topology. Name one like v4:2x2x2, v5e:4x4, v5p:2x2x1 or v6e:2x4.")
        return cls(generation, tuple(map(int, shape.split("x"))), slices)

    @property
    def devices(self) -> int:
        """The number of devices in all slices."""
        return math.prod(self.shape) * self.slices

    def __str__(self) -> str:
        return f"{self.generation}:{'x'.join(map(str, self.shape))}"


def compile_offline() -> None:
    """Set libtpu up to compile only. This process then uses no TPU, and libtpu contacts no host.

    Call it before JAX is imported.
    """
    if find_spec("libtpu") is None:
        raise UsageError(f"Compiling for a TPU needs libtpu. {how_to_install('libtpu')}")
    os.environ.update(OFFLINE)
    if "TPU_LOG_DIR" not in os.environ:
        logs = tempfile.mkdtemp(prefix="meshwright-libtpu-")
        os.environ["TPU_LOG_DIR"] = logs
        atexit.register(shutil.rmtree, logs, ignore_errors=True)
