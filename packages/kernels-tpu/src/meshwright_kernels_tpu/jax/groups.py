"""Which blocks of rows each group of a grouped matmul has rows in."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from meshwright_kernels_tpu.blocks import ceil_div
from meshwright_kernels_tpu.jax.launching import Refs, iota


def list_visits(
    sizes: Array | None, rows: int, block: int, *, visit_empty_groups: bool
) -> tuple[dict[str, Array], Any]:
    """The scalars that list each visit of a group to a block, and their number. A block may be visited by several.

    With no `sizes`, one group visits every block, and there are no scalars.
    """
    blocks = ceil_div(rows, block)
    if sizes is None:
        return {}, blocks
    groups = len(sizes)
    bounds = jnp.clip(jnp.cumulative_sum(sizes, include_initial=True), 0, rows).astype(jnp.int32)
    starts = bounds[:-1]
    ends = bounds[1:]
    counts = jnp.where(ends > starts, -(-ends // block) - starts // block, int(visit_empty_groups))
    visit_ends = jnp.cumsum(counts)
    # One more than there can be, so that the last visit has a next to look at.
    visit = jnp.arange(blocks + groups + 1)
    group = jnp.minimum((visit[:, None] >= visit_ends).sum(1), groups - 1)
    block_offsets = starts // block - visit_ends + counts
    row_block = jnp.minimum(block_offsets[group] + visit, blocks - 1)
    scalars = {"groups": group.astype(jnp.int32), "places": row_block.astype(jnp.int32), "bounds": bounds}
    return scalars, jnp.maximum(visit_ends[-1], 1).astype(jnp.int32)


def group_and_block(visit: Any, *scalars: Any) -> tuple[Any, Any]:
    """A visit's group and block of rows, for an index map. With no scalars, one group visits every block."""
    return (scalars[0][visit], scalars[1][visit]) if scalars else (0, visit)


def rows_of_group(refs: Refs, visit: Array, shape: tuple[int, ...]) -> Array:
    """Which rows of the visited block belong to the visiting group."""
    rows = iota(shape, 0) + refs.places[visit] * shape[0]
    group = refs.groups[visit]
    is_in_group: Array = (rows >= refs.bounds[group]) & (rows < refs.bounds[group + 1])
    return is_in_group
