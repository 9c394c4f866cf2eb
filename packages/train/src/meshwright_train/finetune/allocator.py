"""How glibc hands out the host's memory."""

import ctypes
import os
import platform

# The parameters of mallopt(3).
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Have glibc keep what a step frees. Only a command may do this, since it cannot be undone.

    Otherwise each step returns its activations to the kernel, and takes a page fault for every 4 KB of them again. Any
    setting of the user's own comes first.
    """
    if (library := _glibc()) is not None:
        if not library.mallopt(_MMAP_THRESHOLD, 2**28):
            library.mallopt(_MMAP_THRESHOLD, 2**25)  # The most before glibc 2.35.
        library.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def return_large_blocks() -> None:
    """For a run that is short of memory. The holes in what glibc keeps can come to several times a step's arrays."""
    if (library := _glibc()) is not None:
        library.mallopt(_MMAP_THRESHOLD, 2**22)


def _glibc() -> ctypes.CDLL | None:
    """None with another C library, and where the user has set its allocator."""
    is_set = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not is_set else None
