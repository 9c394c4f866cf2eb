"""The positions of a batch's tokens in the JAX decoder.

Under `jit` their values cannot be checked. There, a position that the model cannot serve makes the result NaN.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from meshwright import UsageError, namespace
from meshwright_layers.models import calls
from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.nn.documents import lengths_in, positions_in, starts
from meshwright_layers.nn.rotary import Rotary


def default_positions(length: int, segment_ids: Array | None) -> Array:
    """They start again in each document, and are 0 in padding."""
    if segment_ids is None:
        return jnp.arange(length)[None]
    segment_ids = jnp.asarray(segment_ids)
    return jnp.where(segment_ids == 0, 0, positions_in(segment_ids))


def check_learned_positions(config: DecoderConfig, positions: Array, *, is_packed: bool) -> None:
    """A packed row may be longer than the table of positions, but none of its documents."""
    limit = config.learned_positions
    length = positions.shape[1]
    if not limit or length <= limit:
        return
    if not is_packed:
        raise UsageError(f"This model has {limit} positions, and rows have {length}.")
    if namespace(positions).is_concrete(positions) and positions.max() >= limit:
        raise UsageError(f"This model has {limit} positions, and a document has {positions.max() + 1}. Shorten it.")


def rotations(
    config: DecoderConfig, tables: Callable[[Rotary, int], tuple[Array, Array]]
) -> dict[tuple[Rotary, int], tuple[Array, Array]]:
    """`tables(rotary, head_dim)`, once for each of the model's rotary embeddings."""
    kinds = dict.fromkeys((attention.rotary, attention.head_dim) for attention in config.attentions)
    return {(rotary, head_dim): tables(rotary, head_dim) for rotary, head_dim in kinds if rotary is not None}


def rotary_tables(
    positions: Array, segment_ids: Array | None, branch_ids: Array | None, rotary: Rotary, head_dim: int
) -> tuple[Array, Array]:
    """The rotary `cos` and `sin` of whole rows, which may be packed, and may have shared prefixes."""
    if not rotary.follows_length or segment_ids is None:
        return rotary.tables(positions, head_dim)
    if branch_ids is None:
        return rotary.tables(positions, head_dim, lengths_in(segment_ids))
    is_too_long = calls.answers_beyond(rotary.trained, branch_ids, positions)
    if namespace(positions).is_concrete(is_too_long) and is_too_long:
        raise calls.prefix_error(calls.rotary_obstacle(rotary.trained))
    branches = (starts(segment_ids) | starts(branch_ids)).cumsum(axis=1)
    lengths = positions - positions_in(branches) + lengths_in(branches)
    cos, sin = rotary.tables(positions, head_dim, lengths)
    return jnp.where(is_too_long, jnp.nan, cos), sin
