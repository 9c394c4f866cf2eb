"""What this machine's processor can do."""

import platform
import re
from functools import cache
from pathlib import Path

__all__ = ["has_bf16", "model_name"]


@cache
def has_bf16() -> bool:
    """Whether it has bf16 product instructions. Emulated bf16 is slower than f32."""
    return bool(set(_description().split()) & {"avx512_bf16", "amx_bf16", "bf16"})


def model_name() -> str:
    name = re.search(r"model name\s*: (.*)", _description())
    return name[1] if name else platform.machine()


def _description() -> str:
    try:
        return Path("/proc/cpuinfo").read_text()
    except OSError:
        return ""
