"""Double quantization: a matrix's scales become bytes that index one table of 256 values.

One table for the whole matrix means that any shard of the scales can be read with no knowledge of where it lies.
"""

import math

from meshwright.arrays import Array, namespace
from meshwright_quant.formats.arithmetic import SMALLEST_NORMAL, flush, keep_bits

# How many cells are halved in each round. They end as 256.
ROUNDS = (1, 2, 4, 8, 16, 16, 16, 32, 32, 32, 32, 32, 16, 16)


def tabulate(rounds: tuple[int, ...], scales: Array) -> tuple[Array, Array]:
    """The index of each scale's nearest entry, and the table."""
    xp = namespace(scales)
    count = math.prod(scales.shape[-2:])
    flat = xp.reshape(scales, (*scales.shape[:-2], count))
    if not math.prod(scales.shape):
        table = xp.zeros((*flat.shape[:-1], 256), dtype=xp.float32, device=xp.device_of(scales))
        return xp.astype(scales, xp.uint8), table
    table = _medians(xp.sort(flat, axis=-1), rounds)
    halves = flush(table * 0.5)
    indices = xp.count_at_most(flush(halves[..., :-1] + halves[..., 1:]), flat)
    return xp.reshape(xp.astype(indices, xp.uint8), scales.shape), table


def _medians(ordered: Array, rounds: tuple[int, ...]) -> Array:
    """Of cells of the sorted scales. Those with the largest count * width² are halved, again and again.

    That spends the entries where the error is. Scales of bf16 weights have few values, and most stay exact.
    """
    xp = namespace(ordered)
    count = ordered.shape[-1]
    halves = flush(ordered * 0.5)
    starts = xp.zeros_like(ordered[..., :1], dtype=xp.int32)
    unit = keep_bits(xp.clip(xp.max(xp.abs(halves), axis=-1, keepdims=True), SMALLEST_NORMAL, 2.0**120), 1)
    for splits in (*rounds, 0):
        ends = xp.concat([starts[..., 1:], xp.full_like(starts[..., :1], count)], axis=-1)
        first = xp.clip(starts, 0, count - 1)
        last = xp.maximum(ends - 1, first)
        if splits:
            low, high = (xp.take_along_axis(halves, ranks, axis=-1) for ranks in (first, last))
            width = flush(xp.divide(flush(high - low), unit), 2.0**-40)
            order = xp.argsort(-(width * width * xp.astype(ends - starts, xp.float32)), axis=-1, stable=True)
            cuts = xp.count_at_most(ordered, xp.take_along_axis(flush(low + high), order[..., :splits], axis=-1))
            starts = xp.sort(xp.concat([starts, cuts], axis=-1), axis=-1)
    return xp.take_along_axis(ordered, (first + last) // 2, axis=-1)
