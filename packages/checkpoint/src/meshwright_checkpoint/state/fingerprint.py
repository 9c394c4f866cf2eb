"""A digest of frozen weights that does not depend on how they are sharded, since it is a sum over their elements."""

from collections.abc import Iterable

import numpy as np
import xxhash

from meshwright.arrays import Array
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Index
from meshwright_checkpoint.arrays import arrays_of, as_bytes
from meshwright_checkpoint.state.places import Entry

_AT_ONCE = 2**16


def fingerprints(entries: Iterable[Entry], peers: ProcessGroup) -> list[int]:
    """One for each entry. All processes must call it."""
    sums = []
    for entry in entries:
        arrays = arrays_of(entry.value)
        place = entry.place
        shape, dtype = arrays.describe(entry.value)
        total = (
            0 if peers.rank else sum(_hash(f"{k} {dtype} {list(sizes)}") for k, sizes in place.shapes(shape).items())
        )
        for shard in entry.own_shards(peers):
            box = arrays.fetcher(shard.data)()
            total += sum(_weighted(name, part.index, part.of(box)) for name, part in place.overlaps(shard.index))
        sums.append(total)
    return [sum(parts) for parts in zip(*peers.exchange(sums), strict=True)]


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def _weighted(name: str, index: Index, values: Array) -> int:
    """The sum of each word times an odd number for its position along each axis."""
    word = min(values.itemsize, 8)
    factors = [_odd_numbers(f"{name} {axis}", part) for axis, part in enumerate(index)]
    if values.itemsize > word or not index:
        factors.append(_odd_numbers(name, slice(0, values.itemsize // word)))
    *leading, columns = factors
    rows = as_bytes(values).view(f"u{word}").reshape(-1, len(columns))
    step = max(1, _AT_ONCE // len(columns))
    sums = np.concatenate([rows[at : at + step].astype(np.uint64) @ columns for at in range(0, len(rows), step)])
    for factor in reversed(leading):
        sums = sums.reshape(-1, len(factor)) @ factor
    return int(sums[0])


def _odd_numbers(seed: str, part: slice) -> Array:
    """By SplitMix64's mixing function."""
    x = np.arange(part.start, part.stop, dtype=np.uint64) + np.uint64(_hash(seed))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x ^ (x >> np.uint64(31))) | np.uint64(1)
