"""Double quantization: a matrix's scales become bytes that index one table of 256 values.

One table for the whole matrix means that any shard of the scales can be read with no knowledge of where it lies.
"""

import math

from meshwright.arrays import Array, namespace
from meshwright_quant.formats.arithmetic import SMALLEST_NORMAL, flush_to_zero, keep_bits

#: How many cells are split in two in each round. They end as 256.
SPLITS_PER_ROUND = (1, 2, 4, 8, 16, 16, 16, 32, 32, 32, 32, 32, 16, 16)


def tabulate(splits_per_round: tuple[int, ...], scales: Array) -> tuple[Array, Array]:
    """The index of each scale's nearest entry, and the table."""
    xp = namespace(scales)
    count = math.prod(scales.shape[-2:])
    flat = xp.reshape(scales, (*scales.shape[:-2], count))
    if not math.prod(scales.shape):
        table = xp.zeros((*flat.shape[:-1], 256), dtype=xp.float32, device=xp.device_of(scales))
        return xp.astype(scales, xp.uint8), table
    table = _cell_medians(xp.sort(flat, axis=-1), splits_per_round)
    halved = flush_to_zero(table * 0.5)
    boundaries = flush_to_zero(halved[..., :-1] + halved[..., 1:])
    indices = xp.count_at_most(boundaries, flat)
    return xp.reshape(xp.astype(indices, xp.uint8), scales.shape), table


def _cell_medians(ordered: Array, splits_per_round: tuple[int, ...]) -> Array:
    """The medians of cells of the sorted scales. Those with the largest count * width² are split, again and again.

    That spends the entries where the error is. Scales of bf16 weights have few values, and most stay exact.
    """
    xp = namespace(ordered)
    count = ordered.shape[-1]
    halved = flush_to_zero(ordered * 0.5)
    starts = xp.zeros_like(ordered[..., :1], dtype=xp.int32)
    largest = xp.max(xp.abs(halved), axis=-1, keepdims=True)
    unit = keep_bits(xp.clip(largest, SMALLEST_NORMAL, 2.0**120), 1)
    for splits in splits_per_round:
        first, last, ends = _cell_bounds(starts, count)
        low = xp.take_along_axis(halved, first, axis=-1)
        high = xp.take_along_axis(halved, last, axis=-1)
        width = flush_to_zero(xp.divide(flush_to_zero(high - low), unit), 2.0**-40)
        error = width * width * xp.astype(ends - starts, xp.float32)
        worst_first = xp.argsort(-error, axis=-1, stable=True)
        middles = xp.take_along_axis(flush_to_zero(low + high), worst_first[..., :splits], axis=-1)
        new_starts = xp.count_at_most(ordered, middles)
        starts = xp.sort(xp.concat([starts, new_starts], axis=-1), axis=-1)
    first, last, _ = _cell_bounds(starts, count)
    return xp.take_along_axis(ordered, (first + last) // 2, axis=-1)


def _cell_bounds(starts: Array, count: int) -> tuple[Array, Array, Array]:
    """Each cell's first and last index, which are valid also if it is empty, and its end."""
    xp = namespace(starts)
    ends = xp.concat([starts[..., 1:], xp.full_like(starts[..., :1], count)], axis=-1)
    first = xp.clip(starts, 0, count - 1)
    return first, xp.maximum(ends - 1, first), ends
