"""The GPU architectures."""

from dataclasses import dataclass

#: The most shared memory that a program can have, in KiB, on the architectures for which there are tiles.
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}


@dataclass(frozen=True)
class Chip:
    """A kind of GPU.

    Attributes:
        name: The architecture, as in "sm_90" or "gfx942".
        model: The name under which it is sold.
        processors: The number of streaming multiprocessors, or of compute units.
    """

    name: str
    model: str = ""
    processors: int = 128

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, times ten. It is 0 for another maker."""
        return int(self.name.removeprefix("sm_")) if self.name.startswith("sm_") else 0

    @property
    def has_fp8(self) -> bool:
        """Whether it multiplies our FP8 formats. gfx942 has FP8 too, but with other exponent biases."""
        return self.capability >= 89

    @property
    def obstacle(self) -> str | None:
        """Why the kernels cannot run on it, or None if they can."""
        if self.capability >= 80 or self.name in ("gfx942", "gfx950"):
            return None
        return f"it needs compute capability 8.0 or AMD's gfx942, and this GPU is {self.name}"


#: The GPU whose tiles and instructions the interpreter takes.
INTERPRETED = Chip("sm_90", "interpreter", 4)
