"""What this machine's processor can do."""

from functools import cache
from pathlib import Path


@cache
def has_bf16() -> bool:
    """Whether it has bf16 product instructions. Emulated bf16 is slower than f32."""
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
    return bool(flags & {"avx512_bf16", "amx_bf16", "bf16"})
