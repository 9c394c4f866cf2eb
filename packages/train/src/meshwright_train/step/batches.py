"""Splits a batch, and weighs what a loss function makes of its parts."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshwright import UsageError, namespace, trees
from meshwright.arrays import Array, is_array, widen

#: By name, a pair of a sum and a count.
Sums = dict[str, Array]


@dataclass(frozen=True)
class Part:
    """This process's share of a micro-batch, and how many processes have that same share.

    A `kind` holds all that decides which kernels it runs, and at what sizes. Only with one can it be a CUDA graph.
    """

    batch: Any
    copies: int = 1
    kind: Hashable = None


class Accumulated(NamedTuple):
    """What a batch's backward passes leave. Times `factor`, the gradients are those of the mean loss.

    In PyTorch, the parameters hold the gradients.
    """

    sums: Sums
    factor: Any
    gradients: Any = None


def split(run: Any, batch: Any, count: int) -> list[Part]:
    """Along the first axis, and over the devices."""
    rows = _rows_in(batch)
    count = max(1, min(count, rows))

    def part(start: int, stop: int) -> Part:
        def cut(_: str, x: Array) -> Array:
            return x[start:stop] if x.ndim and len(x) == rows else x

        copies = run.batch_shards if run.framework == "torch" and stop - start < run.batch_shards else 1
        return Part(run.shard_batch(batch if count == 1 else trees.map_arrays(cut, batch)), copies)

    return [part(rows * number // count, rows * (number + 1) // count) for number in range(count)]


def _rows_in(batch: Any) -> int:
    return next((len(x) for x in trees.flatten(batch).values() if is_array(x) and x.ndim), 1)


def weigh(run: Any, result: Any, part: Part) -> Sums:
    """By name, the sum and the count over all devices."""
    sums = {}
    for name, item in (result if isinstance(result, Mapping) else {"loss": result}).items():
        values, where = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
        if not is_array(values):
            raise UsageError(f"The loss function gave a {type(values).__name__} for {name}. Return an array.")
        xp = namespace(values)
        values = widen(values)
        if where is None:
            count = math.prod(values.shape) if values.ndim else _rows_in(part.batch)
            total = xp.sum(values) if values.ndim else values * count
        elif not is_array(where) or tuple(where.shape) != tuple(values.shape) or where.dtype != xp.bool:
            raise UsageError(f"The second of the pair for {name} must be booleans of the shape {tuple(values.shape)}.")
        else:
            total = xp.sum(xp.where(where, values, 0))
            count = xp.sum(xp.astype(where, values.dtype))
        sums[name] = run.all_reduce_sum(xp.stack([total, xp.zeros_like(total) + count])) / part.copies
    return sums


def loss_in(sums: Sums) -> Array:
    if "loss" not in sums:
        raise UsageError('The loss function returned a dict without "loss". Add that key.')
    return sums["loss"]


def mean(pair: Array) -> Array:
    return pair[0] / at_least_one(pair[1])


def at_least_one(count: Array) -> Array:
    return namespace(count).where(count > 0, count, 1.0)
