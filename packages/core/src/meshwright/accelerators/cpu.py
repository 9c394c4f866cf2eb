"""CPU features of this machine."""

import platform
import re
from functools import cache
from pathlib import Path

__all__ = ["has_bf16", "model_name"]


@cache
def has_bf16() -> bool:
    """Whether the CPU has instructions for bf16 matmuls. Emulated bf16 is slower than f32."""
    return bool(set(_cpuinfo().split()) & {"avx512_bf16", "amx_bf16", "bf16"})


def model_name() -> str:
    """The CPU's model name, or its architecture where the system gives none."""
    name = re.search(r"model name\s*: (.*)", _cpuinfo())
    return name[1] if name else platform.machine()


def _cpuinfo() -> str:
    try:
        return Path("/proc/cpuinfo").read_text()
    except OSError:
        return ""
