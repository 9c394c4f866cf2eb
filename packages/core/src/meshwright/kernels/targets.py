"""How `linear_cross_entropy` tells its kernels which tokens they may skip."""

from typing import Any

__all__ = ["IGNORED", "UNUSED", "tokens_to_compute"]

#: In a kernel's targets, a token whose results are not read, and may be anything finite. Such tokens come last.
UNUSED = -2


# The same before the vocabulary's offsets are subtracted.
IGNORED = -(2**30)


def tokens_to_compute(with_target: Any, tokens: int, device: str) -> Any:
    """Off the CPU they are rounded up to eighths of all, so that steps come in few shapes."""
    unit = 1 if device == "cpu" else max(1, -(-tokens // 8))
    return (with_target + unit - 1) // unit * unit
