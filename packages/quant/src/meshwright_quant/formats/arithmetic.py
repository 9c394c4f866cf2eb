"""f32 arithmetic that gives the same bits in every framework.

XLA flushes subnormals, sums in an order of its own, and fuses a product with the sum that follows it.
"""

from meshwright.arrays import Array, namespace

SMALLEST_NORMAL = 2.0**-126


def flush(x: Array, below: float = SMALLEST_NORMAL) -> Array:
    xp = namespace(x)
    return xp.where(xp.abs(x) < below, 0.0, x)


def keep_bits(x: Array, bits: int) -> Array:
    """Cut to that many significant bits. The product of two numbers of 12 is exact, whether fused or not."""
    xp = namespace(x)
    return xp.bitcast(xp.bitcast(x, xp.int32) & -(1 << (24 - bits)), xp.float32)


def pairwise_sum(x: Array) -> Array:
    """Along the last axis, which stays."""
    while x.shape[-1] > 1:
        x = padded(x, 2)
        x = x[..., : x.shape[-1] // 2] + x[..., x.shape[-1] // 2 :]
    return x


def padded(x: Array, multiple: int) -> Array:
    xp = namespace(x)
    missing = -x.shape[-1] % multiple
    if not missing:
        return x
    return xp.concat([x, xp.zeros((*x.shape[:-1], missing), dtype=x.dtype, device=xp.device_of(x))], axis=-1)


def in_blocks(x: Array, size: int) -> Array:
    """(..., n) as (..., blocks, size), with zeros after the end."""
    return namespace(x).reshape(padded(x, size), (*x.shape[:-1], -(-x.shape[-1] // size), size))
