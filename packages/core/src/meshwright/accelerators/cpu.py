"""CPU features of this machine."""

import platform
import re
from functools import cache
from pathlib import Path

__all__ = ["features", "has_amx", "has_bf16", "has_fast_int16", "model_name"]


@cache
def features() -> frozenset[str]:
    """The vendor and the flags, as Linux names them. On other systems there are none."""
    lines = re.findall(r"^(?:vendor_id|flags|Features)\s*:(.*)", _cpuinfo(), re.MULTILINE)
    return frozenset(" ".join(lines).split())


def has_bf16() -> bool:
    """Whether the CPU has instructions for bf16 matmuls. Emulated bf16 is slower than f32."""
    return bool(features() & {"avx512_bf16", "amx_bf16", "bf16"})


def has_fast_int16() -> bool:
    """Whether the CPU multiplies 16-bit integers faster than f32.

    With VNNI it does. Without, that takes two units for `vpmaddwd` and more for the sums: Intel's from Skylake on,
    which brought `xsavec`, and AMD's from Zen 3 on, which brought `vaes`. AVX-512 leaves no unit for the sums.
    """
    flags = features()
    if flags & {"avx_vnni", "avx512_vnni"}:
        return True
    is_recent = {"GenuineIntel", "xsavec"} <= flags or {"AuthenticAMD", "vaes"} <= flags
    return is_recent and "avx2" in flags and "avx512bw" not in flags


def has_amx() -> bool:
    """Whether the CPU has Intel's tile registers, with their bf16 matmul."""
    return "amx_bf16" in features()


def model_name() -> str:
    """The CPU's model name, or its architecture where the system gives none."""
    name = re.search(r"model name\s*: (.*)", _cpuinfo())
    return name[1] if name else platform.machine()


def _cpuinfo() -> str:
    try:
        return Path("/proc/cpuinfo").read_text()
    except OSError:
        return ""
