"""Which blocks of rows each group of a grouped product has rows in."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from meshwright_kernels_tpu.blocks import ceil_div
from meshwright_kernels_tpu.jax.launching import Refs, iota


def visits(sizes: Array, rows: int, block: int, *, of_empty_groups: bool) -> tuple[dict[str, Array], Array]:
    """The scalars that list each visit of a group to a block, and their number. A block may be visited by several."""
    blocks = ceil_div(rows, block)
    groups = len(sizes)
    bounds = jnp.clip(jnp.cumulative_sum(sizes, include_initial=True), 0, rows).astype(jnp.int32)
    starts = bounds[:-1]
    ends = bounds[1:]
    counts = jnp.where(ends > starts, -(-ends // block) - starts // block, int(of_empty_groups))
    # One more than there can be, so that the last visit has a next to look at.
    last = jnp.cumsum(counts)
    visit = jnp.arange(blocks + groups + 1)
    group = jnp.minimum((visit[:, None] >= last).sum(1), groups - 1)
    place = jnp.minimum((starts // block - last + counts)[group] + visit, blocks - 1)
    scalars = {"groups": group.astype(jnp.int32), "places": place.astype(jnp.int32), "bounds": bounds}
    return scalars, jnp.maximum(last[-1], 1).astype(jnp.int32)


def group_and_block(visit: Any, *scalars: Any) -> tuple[Any, Any]:
    """For an index map. With no scalars there is one group, which visits every block."""
    return (scalars[0][visit], scalars[1][visit]) if scalars else (0, visit)


def own_rows(refs: Refs, visit: Array, shape: tuple[int, ...]) -> Array:
    """Which rows of the visited block belong to the visiting group."""
    rows = iota(shape, 0) + refs.places[visit] * shape[0]
    group = refs.groups[visit]
    found: Array = (rows >= refs.bounds[group]) & (rows < refs.bounds[group + 1])
    return found
