"""Splits a batch into micro-batches, and reduces a loss function's results to sums and counts that add up over them."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshwright import Run, UsageError, namespace, trees
from meshwright.arrays import Array, is_array, widen

#: By a metric's name, an array of two: the sum of its terms, and their count.
Sums = dict[str, Array]


@dataclass(frozen=True)
class MicroBatch:
    """This process's shard of a micro-batch.

    Attributes:
        batch: The tree of arrays.
        copies: How many processes have this same shard.
        kind: All that decides which kernels it runs, and at what sizes. Only with one can it be a CUDA graph.
    """

    batch: Any
    copies: int = 1
    kind: Hashable = None


class Accumulated(NamedTuple):
    """What the backward passes of a batch's micro-batches leave.

    Attributes:
        sums: Over the global batch.
        factor: Multiplies the gradients into those of the mean loss.
        gradients: In JAX. In PyTorch, the parameters hold them.
    """

    sums: Sums
    factor: Any
    gradients: Any = None


@dataclass(frozen=True)
class LocalSums:
    """A metric that the loss function has reduced itself.

    Attributes:
        pair: Along its first axis, the sum of this process's terms and their count. They may be vectors.
    """

    pair: Array


def split_batch(run: Run, batch: Any, count: int) -> list[MicroBatch]:
    """Split a batch along its first axis into at most `count` micro-batches, and shard each over the devices."""
    batch_size = _batch_size(batch)
    count = max(1, min(count, batch_size))
    micro_batches = []
    for number in range(count):
        start = batch_size * number // count
        stop = batch_size * (number + 1) // count
        arrays = batch if count == 1 else _slice_batch(batch, batch_size, start, stop)
        is_replicated = run.framework == "torch" and stop - start < run.batch_shards
        copies = run.batch_shards if is_replicated else 1
        micro_batches.append(MicroBatch(run.shard_batch(arrays), copies))
    return micro_batches


def _batch_size(batch: Any) -> int:
    """The length of its first array that has an axis."""
    return next((len(x) for x in trees.flatten(batch).values() if is_array(x) and x.ndim), 1)


def _slice_batch(batch: Any, batch_size: int, start: int, stop: int) -> Any:
    """Arrays of another length than the batch's stay whole."""

    def slice_array(_: str, x: Array) -> Array:
        return x[start:stop] if x.ndim and len(x) == batch_size else x

    return trees.map_arrays(slice_array, batch)


def sums_and_counts(run: Run, result: Any, micro_batch: MicroBatch) -> Sums:
    """Reduce what a loss function returned to each metric's sum and count, all-reduced over the devices."""
    metrics = result if isinstance(result, Mapping) else {"loss": result}
    sums = {}
    for name, metric in metrics.items():
        sums[name] = run.all_reduce_sum(_local_sum_and_count(name, metric, micro_batch)) / micro_batch.copies
    return sums


def _local_sum_and_count(name: str, metric: Any, micro_batch: MicroBatch) -> Array:
    if isinstance(metric, LocalSums):
        return metric.pair
    has_mask = isinstance(metric, tuple) and len(metric) == 2
    values, mask = metric if has_mask else (metric, None)
    if not is_array(values):
        raise UsageError(f"The loss function gave a {type(values).__name__} for {name}. Return an array.")
    xp = namespace(values)
    values = widen(values)
    if mask is not None:
        if not is_array(mask) or tuple(mask.shape) != tuple(values.shape) or mask.dtype != xp.bool:
            raise UsageError(f"The second of the pair for {name} must be booleans of the shape {tuple(values.shape)}.")
        total = xp.sum(xp.where(mask, values, 0))
        count = xp.sum(xp.astype(mask, values.dtype))
    elif values.ndim:
        total = xp.sum(values)
        count = math.prod(values.shape)
    else:  # It is the mean over the micro-batch's samples.
        count = _batch_size(micro_batch.batch)
        total = values * count
    return xp.stack([total, xp.zeros_like(total) + count])


def loss_pair(sums: Sums) -> Array:
    """The sum and the count of the loss."""
    if "loss" not in sums:
        raise UsageError('The loss function returned a dict without "loss". Add that key.')
    return sums["loss"]


def mean(pair: Array) -> Array:
    """Divide a sum by its count. With no terms, it is 0."""
    return pair[0] / at_least_one(pair[1])


def means(sums: Sums) -> dict[str, Any]:
    return {name: mean(pair) for name, pair in sums.items()}


def at_least_one(count: Array) -> Array:
    """A count that is safe to divide by: 1 in the place of 0."""
    return namespace(count).where(count > 0, count, 1.0)
