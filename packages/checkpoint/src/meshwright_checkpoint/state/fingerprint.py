"""A hash of frozen weights that does not depend on how they are sharded, since it is a sum over their elements."""

from collections.abc import Iterable

import numpy as np
import xxhash

from meshwright.arrays import Array
from meshwright.files.host_arrays import release_pages
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Index
from meshwright_checkpoint.arrays import as_bytes, backend_of
from meshwright_checkpoint.state.places import Entry

_CHUNK_WORDS = 2**16


def fingerprints(entries: Iterable[Entry], process_group: ProcessGroup) -> list[int]:
    """A collective that gives the fingerprint of each entry."""
    local_sums = [_local_sum(entry, process_group) for entry in entries]
    by_rank = process_group.exchange(local_sums)
    return [sum(terms) for terms in zip(*by_rank, strict=True)]


def _local_sum(entry: Entry, process_group: ProcessGroup) -> int:
    """The terms of the shards that this rank would write. Rank 0 adds those of the names, dtypes and shapes."""
    backend = backend_of(entry.value)
    shape, dtype = entry.place.describe(entry.value)
    total = 0
    if process_group.rank == 0:
        for name, tensor_shape in entry.place.shapes(shape).items():
            total += _hash(f"{name} {dtype} {list(tensor_shape)}")
    for shard in entry.shards_to_write(process_group):
        fetch = backend.fetcher(shard.data)
        values = fetch()
        for name, overlap in entry.place.overlaps(shard.index):
            total += _weighted_sum(name, overlap.index, overlap.of(values))
            release_pages()
    return total


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def _weighted_sum(name: str, index: Index, values: Array) -> int:
    """The sum of each word times an odd number for its position along each axis, modulo 2^64."""
    word_size = min(values.itemsize, 8)
    factors_by_axis = [_odd_numbers(f"{name} {axis}", span) for axis, span in enumerate(index)]
    if values.itemsize > word_size or not index:  # An element's words are one more axis.
        factors_by_axis.append(_odd_numbers(name, slice(0, values.itemsize // word_size)))
    *leading_factors, column_factors = factors_by_axis
    rows = as_bytes(values).view(f"u{word_size}").reshape(-1, len(column_factors))
    rows_per_chunk = max(1, _CHUNK_WORDS // len(column_factors))
    chunks = (rows[start : start + rows_per_chunk] for start in range(0, len(rows), rows_per_chunk))
    sums = np.concatenate([chunk.astype(np.uint64) @ column_factors for chunk in chunks])
    for factors in reversed(leading_factors):
        sums = sums.reshape(-1, len(factors)) @ factors
    return int(sums[0])


def _odd_numbers(seed: str, span: slice) -> Array:
    """A pseudo-random odd number for each position in the span, by SplitMix64's mixing function."""
    x = np.arange(span.start, span.stop, dtype=np.uint64) + np.uint64(_hash(seed))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return (x ^ (x >> np.uint64(31))) | np.uint64(1)
