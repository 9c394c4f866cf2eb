"""What both passes know about a block of pairs. Keys run down the sublanes and queries along the lanes.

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

LOG2E = math.log2(math.e)
#: From the grid's indices and the scalars, a step's row, head, block of queries and block of keys.
Place = Callable[..., tuple[Any, Any, Any, Any]]


@dataclass(frozen=True)
class Rules:
    """`scale` is positive."""

    causal: bool
    window: int | None
    softcap: float | None
    scale: float
    dropout: float

    def unit(self, *, biased: bool) -> float:
        """What `scores` leaves for the exponent's own multiplication to apply."""
        return 1.0 if biased else self.softcap or self.scale


class Marks(NamedTuple):
    """The arrays that have no gradient. `mask` is (batch, heads, keys, queries), or broadcasts to that."""

    offset: Array
    q_segments: Array | None
    k_segments: Array | None
    mask: Array | None
    dropout_states: Array | None


def of_queries(x: Array, size: int, place: Place) -> tuple[Array, pl.BlockSpec]:
    """An input of shape (batch, heads, any, queries)."""
    return padded(x, size), query_blocks(x.shape, size, place)


def query_blocks(shape: tuple[int, ...], size: int, place: Place) -> pl.BlockSpec:
    def index(*at: Any) -> Any:
        row, head, i, _ = place(*at)
        return row, head if shape[1] > 1 else 0, 0, i

    return pl.BlockSpec((None, None, shape[2], size), index)


def of_keys(x: Array, size: int, place: Place, heads: int) -> tuple[Array, pl.BlockSpec]:
    """An input of shape (batch, a divisor of the heads, keys, any)."""

    def index(*at: Any) -> Any:
        row, head, _, j = place(*at)
        return row, head // (heads // x.shape[1]) if x.shape[1] > 1 else 0, j, 0

    return padded(x, size, 1), pl.BlockSpec((None, None, size, x.shape[3]), index)


def of_pairs(x: Array, queries: int, keys: int, place: Place) -> tuple[Array, pl.BlockSpec]:
    """An input that broadcasts to (batch, heads, keys, queries)."""
    block = keys if x.shape[2] > 1 else 1, queries if x.shape[3] > 1 else 1

    def index(*at: Any) -> Any:
        row, head, i, j = place(*at)
        return tuple(each if size > 1 else 0 for each, size in zip((row, head, j, i), x.shape, strict=True))

    return padded(x, *block), pl.BlockSpec((None, None, *block), index)


def shared_inputs(arrays: tuple[Any, ...], marks: Marks, queries: int, keys: int, place: Place) -> dict[str, Any]:
    q, k, v, bias = arrays
    heads = q.shape[1]
    inputs = dict.fromkeys(("bias", "mask", "q_segments", "k_segments", "dropout_states"))
    inputs |= {name: of_keys(x, keys, place, heads) for name, x in (("k", k), ("v", v))}
    if bias is not None:
        inputs["bias"] = of_pairs(bias, queries, keys, place)
    if marks.mask is not None:
        inputs["mask"] = of_pairs(marks.mask.astype(jnp.int8), queries, keys, place)
    if marks.q_segments is not None and marks.k_segments is not None:
        in_every_lane = jnp.broadcast_to(marks.k_segments[:, None, :, None], (k.shape[0], 1, k.shape[2], LANES))
        inputs["q_segments"] = of_queries(marks.q_segments[:, None, None], queries, place)
        inputs["k_segments"] = of_keys(in_every_lane, keys, place, heads)
    if marks.dropout_states is not None:
        inputs["dropout_states"] = of_queries(marks.dropout_states[:, :, None], queries, place)
    return {"q": of_queries(q, queries, place)} | inputs


def parts(refs: Refs, j: Array, most: int) -> Iterator[tuple[Refs, Array]]:
    """A block in parts of at most so many keys, each with its index among all such parts."""
    keys = math.gcd(refs.k.shape[0], most)
    count = refs.k.shape[0] // keys
    by_key = {name: getattr(refs, name) for name in ("k", "v", "k_segments", "bias", "mask")}
    by_key = {name: ref for name, ref in by_key.items() if ref is not None and ref.shape[0] > 1}
    for part in range(count):
        views = {name: ref.at[pl.ds(part * keys, keys)] for name, ref in by_key.items()}
        yield Refs(**vars(refs) | views), j * count + part


def scores(products: Array, refs: Refs, rules: Rules, i: Array, j: Array, keys: int) -> tuple[Array, Array | None]:
    """A block's scores in the rules' `unit`, -inf where hidden. With a soft cap, also the tanh."""
    height, width = products.shape
    capped = None
    if rules.softcap:
        products = capped = jnp.tanh(products * (rules.scale / rules.softcap))
    if refs.bias is not None:
        products = products * (rules.softcap or rules.scale) + refs.bias[...].astype(jnp.float32)
    seen = []
    rows = iota(products.shape, 0)
    if rules.causal:
        latest = iota((1, width), 1) + (refs.offset[0] + i * width - j * height)
        seen += [rows <= latest] + ([rows > latest - rules.window] if rules.window else [])
    if keys % height:
        seen.append(rows < keys - j * height)
    if refs.q_segments is not None:
        seen.append(jnp.tile(refs.k_segments[...], (1, width // LANES)) == refs.q_segments[...])
    if refs.mask is not None:
        seen.append(jnp.broadcast_to(refs.mask[...].astype(jnp.int32), products.shape) != 0)
    for condition in seen:
        products = jnp.where(condition, products, -jnp.inf)
    return products, capped


def power(x: Array, exponent: float) -> Array:
    return jnp.exp2(x if math.isclose(exponent, 1) else x * exponent)


def dropped(x: Array, refs: Refs, rules: Rules, j: Array) -> Array:
    if not rules.dropout:
        return x
    kept = dropout_keep_mask(refs.dropout_states[...], iota(x.shape, 0) + j * x.shape[0], rules.dropout)
    return jnp.where(kept, x * (1 / (1 - rules.dropout)), 0.0)
