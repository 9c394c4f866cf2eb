"""The loss mask in `ops.linear_cross_entropy`: how the op tells its kernels which tokens they may skip."""

from typing import Any

__all__ = ["IGNORED", "UNUSED", "tokens_to_compute"]

#: In a kernel's targets, a token whose results are not read, and may be anything finite. Such tokens come last.
UNUSED = -2
#: Marks such a token on its way to the shards. It stays negative whatever vocabulary offset is subtracted.
IGNORED = -(2**30)


def tokens_to_compute(with_target: Any, tokens: int, device: str) -> Any:
    """How many tokens the loss's kernel is given. Off the CPU it is rounded up, so that steps come in few shapes.

    Args:
        with_target: The number of tokens that have a target, as an integer or a scalar array.
        tokens: The number of all tokens. The rounding is to eighths of it.
        device: The kind of device, such as "cuda".
    """
    unit = 1 if device == "cpu" else max(1, -(-tokens // 8))
    return (with_target + unit - 1) // unit * unit
