"""Tunes glibc's malloc for training on a CPU. A user's own `MALLOC_*` settings always come first."""

import ctypes
import os
import platform

# The parameters of mallopt(3).
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def keep_freed_memory(framework: str) -> None:
    """Have glibc keep the memory that a step frees. Only a command may do this, since it cannot be undone.

    Otherwise each step returns its activations to the kernel, and takes a page fault for every 4 KB of them again.
    XLA has them all in one block, so for JAX larger blocks are kept.
    """
    glibc = _tunable_glibc()
    if glibc is None:
        return
    is_accepted = glibc.mallopt(_MMAP_THRESHOLD, 2**30 if framework == "jax" else 2**28)
    if not is_accepted:
        glibc.mallopt(_MMAP_THRESHOLD, 2**25)  # The maximum before glibc 2.35.
    glibc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def return_large_blocks() -> None:
    """Have glibc return large freed blocks to the kernel, for a run that is short of memory.

    The holes in the memory that glibc keeps can come to several times a step's arrays.
    """
    glibc = _tunable_glibc()
    if glibc is not None:
        glibc.mallopt(_MMAP_THRESHOLD, 2**22)


def return_freed_memory() -> None:
    """Have glibc keep next to nothing, for a run whose state passes through memory on its way to a disk."""
    glibc = _tunable_glibc()
    if glibc is not None:
        glibc.mallopt(_MMAP_THRESHOLD, 2**19)
        glibc.mallopt(_TRIM_THRESHOLD, 2**22)


def _tunable_glibc() -> ctypes.CDLL | None:
    """None with another C library, and where the user has tuned malloc."""
    if any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return None
    library_name, _ = platform.libc_ver()
    return ctypes.CDLL(None) if library_name == "glibc" else None
