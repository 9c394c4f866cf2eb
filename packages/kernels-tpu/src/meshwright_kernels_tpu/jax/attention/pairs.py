"""What both passes know about a block of query-key pairs. Keys run down the sublanes and queries along the lanes.

That way a query's maximum and sum take no step across lanes, and are stored as one number and not as 128.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from meshwright.kernels.masks import dropout_keep_mask
from meshwright_kernels_tpu.blocks import LANES
from meshwright_kernels_tpu.jax.launching import Refs, iota, padded

#: exp(x) is exp2(x * LOG2E).
LOG2E = math.log2(math.e)
#: From the grid's indices and the scalars, a step's sequence, head, block of queries and block of keys.
Place = Callable[..., tuple[Any, Any, Any, Any]]
# The inputs that have an integer for each query, and their counterparts for the keys.
_QUERY_IDS = ("q_segments", "q_branches", "q_positions")
_KEY_IDS = ("k_segments", "k_branches", "k_positions")


@dataclass(frozen=True)
class ScoreRules:
    """The static options that decide the scores. `scale` is positive."""

    causal: bool
    window: int | None
    softcap: float | None
    scale: float
    dropout: float

    def unit(self, *, biased: bool) -> float:
        """The factor that `masked_scores` leaves for the exponent's own multiplication to apply."""
        if biased:
            return 1.0
        return self.softcap or self.scale


class MaskInputs(NamedTuple):
    """The arrays that have no gradient. `mask` is (batch, heads, keys, queries), or broadcasts to that.

    Where there are positions, the window counts them and not indices.
    """

    offset: Array
    q_segments: Array | None
    k_segments: Array | None
    mask: Array | None
    dropout_states: Array | None
    q_branches: Array | None = None
    k_branches: Array | None = None
    q_positions: Array | None = None
    k_positions: Array | None = None


def query_input(x: Array, size: int, place: Place) -> tuple[Array, pl.BlockSpec]:
    """Pad and block an input of shape (batch, heads, any, queries)."""
    return padded(x, size), query_blocks(x.shape, size, place)


def query_blocks(shape: tuple[int, ...], size: int, place: Place) -> pl.BlockSpec:
    def index(*indices: Any) -> Any:
        row, head, i, _ = place(*indices)
        return row, head if shape[1] > 1 else 0, 0, i

    return pl.BlockSpec((None, None, shape[2], size), index)


def key_input(x: Array, size: int, place: Place, heads: int) -> tuple[Array, pl.BlockSpec]:
    """Pad and block an input of shape (batch, a divisor of the heads, keys, any)."""

    def index(*indices: Any) -> Any:
        row, head, _, j = place(*indices)
        kv_head = head // (heads // x.shape[1]) if x.shape[1] > 1 else 0
        return row, kv_head, j, 0

    return padded(x, size, 1), pl.BlockSpec((None, None, size, x.shape[3]), index)


def pair_input(x: Array, queries: int, keys: int, place: Place) -> tuple[Array, pl.BlockSpec]:
    """Pad and block an input that broadcasts to (batch, heads, keys, queries)."""
    block = keys if x.shape[2] > 1 else 1, queries if x.shape[3] > 1 else 1

    def index(*indices: Any) -> Any:
        row, head, i, j = place(*indices)
        return tuple(coordinate if size > 1 else 0 for coordinate, size in zip((row, head, j, i), x.shape, strict=True))

    return padded(x, *block), pl.BlockSpec((None, None, *block), index)


def shared_inputs(
    arrays: tuple[Any, ...], mask_inputs: MaskInputs, queries: int, keys: int, place: Place
) -> dict[str, Any]:
    """The inputs of both passes, with their blocks."""
    q, k, v, bias = arrays
    heads = q.shape[1]
    inputs = dict.fromkeys(("bias", "mask", *_QUERY_IDS, *_KEY_IDS, "dropout_states"))
    inputs |= {name: key_input(x, keys, place, heads) for name, x in (("k", k), ("v", v))}
    if bias is not None:
        inputs["bias"] = pair_input(bias, queries, keys, place)
    if mask_inputs.mask is not None:
        inputs["mask"] = pair_input(mask_inputs.mask.astype(jnp.int8), queries, keys, place)
    for q_name, k_name in zip(_QUERY_IDS, _KEY_IDS, strict=True):
        q_ids = getattr(mask_inputs, q_name)
        k_ids = getattr(mask_inputs, k_name)
        if q_ids is not None:
            in_every_lane = jnp.broadcast_to(k_ids[:, None, :, None], (k.shape[0], 1, k.shape[2], LANES))
            inputs[q_name] = query_input(q_ids[:, None, None], queries, place)
            inputs[k_name] = key_input(in_every_lane, keys, place, heads)
    if mask_inputs.dropout_states is not None:
        inputs["dropout_states"] = query_input(mask_inputs.dropout_states[:, :, None], queries, place)
    return {"q": query_input(q, queries, place)} | inputs


def parts(refs: Refs, j: Array, max_keys: int) -> Iterator[tuple[Refs, Array]]:
    """Split a block into parts of at most `max_keys` keys, each with its index among all such parts."""
    keys = math.gcd(refs.k.shape[0], max_keys)
    count = refs.k.shape[0] // keys
    by_key = {name: getattr(refs, name) for name in ("k", "v", *_KEY_IDS, "bias", "mask")}
    by_key = {name: ref for name, ref in by_key.items() if ref is not None and ref.shape[0] > 1}
    for part in range(count):
        views = {name: ref.at[pl.ds(part * keys, keys)] for name, ref in by_key.items()}
        yield Refs(**vars(refs) | views), j * count + part


def masked_scores(
    scores: Array, refs: Refs, rules: ScoreRules, i: Array, j: Array, kv_length: int
) -> tuple[Array, Array | None]:
    """A block's scores in the rules' `unit`, -inf where hidden. With a soft cap, also the tanh."""
    height, width = scores.shape
    capped = None
    if rules.softcap:
        capped = jnp.tanh(scores * (rules.scale / rules.softcap))
        scores = capped
    if refs.bias is not None:
        scores = scores * (rules.softcap or rules.scale) + refs.bias[...].astype(jnp.float32)
    conditions = []
    rows = iota(scores.shape, 0)
    if rules.causal:
        latest = iota((1, width), 1) + (refs.offset[0] + i * width - j * height)
        conditions.append(rows <= latest)
        if rules.window and refs.q_positions is None:
            conditions.append(rows > latest - rules.window)
    if kv_length % height:
        conditions.append(rows < kv_length - j * height)
    if refs.q_segments is not None:
        conditions.append(jnp.tile(refs.k_segments[...], (1, width // LANES)) == refs.q_segments[...])
    if refs.q_branches is not None:
        k_branches = jnp.tile(refs.k_branches[...], (1, width // LANES))
        conditions.append((k_branches == 0) | (k_branches == refs.q_branches[...]))
    if refs.q_positions is not None:
        conditions.append(jnp.tile(refs.k_positions[...], (1, width // LANES)) > refs.q_positions[...] - rules.window)
    if refs.mask is not None:
        conditions.append(jnp.broadcast_to(refs.mask[...].astype(jnp.int32), scores.shape) != 0)
    for condition in conditions:
        scores = jnp.where(condition, scores, -jnp.inf)
    return scores, capped


def scaled_exp2(x: Array, exponent: float) -> Array:
    return jnp.exp2(x if math.isclose(exponent, 1) else x * exponent)


def apply_dropout(x: Array, refs: Refs, rules: ScoreRules, j: Array) -> Array:
    if not rules.dropout:
        return x
    is_kept = dropout_keep_mask(refs.dropout_states[...], iota(x.shape, 0) + j * x.shape[0], rules.dropout)
    return jnp.where(is_kept, x * (1 / (1 - rules.dropout)), 0.0)
