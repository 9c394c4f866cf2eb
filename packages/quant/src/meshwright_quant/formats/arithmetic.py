"""f32 arithmetic that gives the same bits in every framework.

XLA flushes subnormals, sums in an order of its own, and fuses a multiplication with the addition that follows it.
"""

from meshwright.arrays import Array, namespace

#: The smallest f32 that is not subnormal.
SMALLEST_NORMAL = 2.0**-126


def flush_to_zero(x: Array, below: float = SMALLEST_NORMAL) -> Array:
    xp = namespace(x)
    return xp.where(xp.abs(x) < below, 0.0, x)


def divide_in_place(x: Array, scales: Array) -> Array:
    """`x` times the reciprocals of its scales, or 0 where a scale is 0."""
    xp = namespace(x)
    # The reciprocal of a huge scale would be subnormal, which a power of two avoids without changing a code.
    shrink = xp.where(scales > 2.0**125, 0.25, xp.ones_like(scales))
    x *= shrink
    is_zero = scales == 0
    reciprocals = xp.divide(xp.ones_like(scales), xp.where(is_zero, 1.0, scales * shrink))
    x *= xp.where(is_zero, 0.0, reciprocals)
    return x


def keep_bits(x: Array, bits: int) -> Array:
    """Truncate to that many significant bits. The product of two numbers of 12 is exact, whether fused or not."""
    xp = namespace(x)
    return xp.bitcast(xp.bitcast(x, xp.int32) & -(1 << (24 - bits)), xp.float32)


def pairwise_sum(x: Array) -> Array:
    """Sum along the last axis, which stays, in one fixed order."""
    while x.shape[-1] > 1:
        x = _padded(x, 2)
        middle = x.shape[-1] // 2
        x = x[..., :middle] + x[..., middle:]
    return x


def _padded(x: Array, multiple: int) -> Array:
    xp = namespace(x)
    missing = -x.shape[-1] % multiple
    if not missing:
        return x
    zeros = xp.zeros((*x.shape[:-1], missing), dtype=x.dtype, device=xp.device_of(x))
    return xp.concat([x, zeros], axis=-1)


def in_blocks(x: Array, size: int) -> Array:
    """Reshape (..., n) as (..., blocks, size), with zeros after the end."""
    block_count = -(-x.shape[-1] // size)
    return namespace(x).reshape(_padded(x, size), (*x.shape[:-1], block_count, size))
