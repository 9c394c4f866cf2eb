"""Flash attention (Dao, 2023, arXiv:2307.08691) as loops over tiles that XLA compiles once.

Each tile of queries visits only the key tiles that it can see.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from meshwright.arrays.jax import device_kind, match_varying_axes, wide_einsum
from meshwright.kernels.masks import attention_keep_mask, tiles_in_reach, visible
from meshwright_layers.kernels import settings

# The queries, and the keys, in a tile.
_CPU_TILE = 128
_ACCELERATOR_TILE = 512
_BITS = {"float32": (8, 23), "bfloat16": (8, 7), "float16": (5, 10)}  # Of the exponent and the mantissa.


@partial(
    jax.tree_util.register_dataclass,
    data_fields=[
        "segment_ids",
        "kv_segment_ids",
        "branch_ids",
        "kv_branch_ids",
        "positions",
        "kv_positions",
        "mask",
        "q_offset",
        "seed",
    ],
    meta_fields=[
        "causal",
        "window",
        "softcap",
        "scale",
        "dropout",
        "softmax_dtype",
        "kv_length",
        "query_block",
        "key_block",
    ],
)
@dataclass(frozen=True)
class _Rules:
    """The op's arguments, with the masks padded to whole tiles, and the tiles' size."""

    segment_ids: Any
    kv_segment_ids: Any
    branch_ids: Any
    kv_branch_ids: Any
    positions: Any
    kv_positions: Any
    mask: Any
    q_offset: Any
    seed: Any
    causal: bool
    window: int | None
    softcap: float | None
    scale: float
    dropout: float
    softmax_dtype: str | None
    kv_length: int
    query_block: int
    key_block: int


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    bias: Any,
    return_lse: bool,
    branch_ids: Any = None,
    positions: Any = None,
    **arguments: Any,
) -> tuple[Array, Array]:
    batch, length, heads, _ = q.shape
    kv_length, kv_heads = k.shape[1:3]
    tile = _CPU_TILE if device_kind(q) == "cpu" else _ACCELERATOR_TILE
    query_block = min(settings.query_block or tile, length)
    key_block = min(settings.key_block or tile, kv_length)

    def to_tiles(x: Any, block: int) -> Any:
        """(batch, length, heads, d) to (tiles, batch, kv_heads, group * block, d)."""
        x = _pad(x, block, 1, 1)
        x = x.reshape(batch, x.shape[1] // block, block, *x.shape[2:]).transpose(1, 0, 3, 2, 4)
        return x.reshape(x.shape[0], batch, kv_heads, x.shape[2] // kv_heads * block, x.shape[-1])

    def from_tiles(x: Array) -> Array:
        x = x.reshape(x.shape[0], batch, heads, query_block, x.shape[-1]).transpose(1, 0, 3, 2, 4)
        return x.reshape(batch, x.shape[1] * query_block, heads, x.shape[-1])[:, :length]

    arguments |= {"branch_ids": branch_ids, "positions": positions}
    for name in ("segment_ids", "branch_ids", "positions"):
        arguments[name] = _pad(arguments[name], query_block)
        arguments[f"kv_{name}"] = _pad(arguments.get(f"kv_{name}"), key_block)
    arguments["mask"] = _pad(arguments["mask"], query_block, key_block)
    rules = _Rules(**arguments, kv_length=kv_length, query_block=query_block, key_block=key_block)
    q = to_tiles(q, query_block)
    k = to_tiles(k, key_block)
    v = to_tiles(v, key_block)
    bias = _pad(bias, query_block, key_block)
    q, k, v, bias = match_varying_axes((q, k, v, bias), (q, k, v, bias, *jax.tree.leaves(rules)))
    output, lse = _flash(q, k, v, bias, rules)
    return from_tiles(output), from_tiles(lse)[..., 0]


def _pad(x: Any, *blocks: int) -> Any:
    """Pad the last axes to multiples of the blocks, but for those that broadcast."""
    if x is None:
        return None
    padding = [(0, 0)] * (x.ndim - len(blocks))
    for size, block in zip(x.shape[-len(blocks) :], blocks, strict=True):
        padding.append((0, -size % block if size > 1 else 0))
    return jnp.pad(x, padding, mode="edge")


def _over_key_tiles(rules: _Rules, i: Array, key_tiles: int, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    """Run `carry = body(j, carry)` for the key tiles `j` that query tile `i` can see."""
    is_visible = _visible_key_tiles(rules, i, key_tiles)
    if rules.branch_ids is not None:  # Other branches lie between a query and its prefix, so the tiles are no range.
        (listed,) = jnp.nonzero(is_visible, size=key_tiles)
        return lax.fori_loop(0, is_visible.sum(), lambda n, carry: body(listed[n], carry), carry)
    first = jnp.argmax(is_visible)
    stop = jnp.where(is_visible.any(), key_tiles - jnp.argmax(is_visible[::-1]), 0)
    return lax.fori_loop(first, stop, body, carry)


def _visible_key_tiles(rules: _Rules, i: Array, key_tiles: int) -> Array:
    """For each key tile, whether query tile `i` may see some of it, in any sequence."""

    def of_queries(ids: Any) -> Any:
        return None if ids is None else _ids_of_tile(ids, i, rules.query_block)[:, None]

    def of_keys(ids: Any) -> Any:
        return None if ids is None else ids.reshape(ids.shape[0], key_tiles, rules.key_block)

    key_starts = jnp.arange(key_tiles) * rules.key_block
    query_start = i * rules.query_block + rules.q_offset
    is_visible = jnp.ones(key_tiles, bool)
    if rules.causal:
        is_visible &= key_starts < query_start + rules.query_block
    if rules.window is not None and rules.positions is None:
        is_visible &= key_starts + rules.key_block - 1 > query_start - rules.window
    by_sequence = is_visible[None]
    if rules.segment_ids is not None:
        query_ids = of_queries(rules.segment_ids)
        key_ids = of_keys(rules.kv_segment_ids)
        by_sequence &= (key_ids.max(2) >= query_ids.min(2)) & (key_ids.min(2) <= query_ids.max(2))
    if rules.branch_ids is not None:
        branch_ids = of_queries(rules.branch_ids), of_keys(rules.kv_branch_ids)
        positions = of_queries(rules.positions), of_keys(rules.kv_positions)
        by_sequence &= tiles_in_reach(*branch_ids, *positions, rules.window)[:, 0]
    return by_sequence.any(0)


def _ids_of_tile(ids: Any, tile: Array, block: int) -> Any:
    return None if ids is None else lax.dynamic_slice_in_dim(ids, tile * block, block, 1)


def _tile_start(x: Array, rules: _Rules, i: Array, j: Array) -> list[Array]:
    """Where tile (i, j) begins in a mask or bias. Along an axis that broadcasts, that is 0."""
    query_start = i * rules.query_block * (x.shape[2] > 1)
    key_start = j * rules.key_block * (x.shape[3] > 1)
    return [jnp.asarray(start, jnp.int32) for start in (0, 0, query_start, key_start)]


def _tile_of(x: Array, rules: _Rules, i: Array, j: Array) -> Array:
    sizes = (*x.shape[:2], min(x.shape[2], rules.query_block), min(x.shape[3], rules.key_block))
    return lax.dynamic_slice(x, _tile_start(x, rules, i, j), sizes)


def _by_head(scores: Array, rules: _Rules) -> Array:
    """(batch, kv_heads, group * queries, keys) to (batch, heads, queries, keys)."""
    heads = scores.shape[1] * scores.shape[2] // rules.query_block
    return scores.reshape(scores.shape[0], heads, rules.query_block, rules.key_block)


def _scores(q: Array, k: Array, bias: Any, rules: _Rules, i: Array, j: Array) -> tuple[Array, Any, Any]:
    """Tile (i, j)'s masked scores, the soft cap's derivative, and dropout's factors. Those two are 1 where unused."""
    scores = wide_einsum("bhqd,bhkd->bhqk", q, k) * rules.scale
    grouped_shape = scores.shape
    softcap_grad: Any = 1.0
    if rules.softcap is not None:
        squashed = jnp.tanh(scores / rules.softcap)
        scores = rules.softcap * squashed
        softcap_grad = 1 - squashed * squashed
    scores = _by_head(scores, rules)
    if bias is not None:
        scores += _tile_of(bias, rules, i, j).astype(scores.dtype)
    if rules.softmax_dtype is not None:
        scores = lax.reduce_precision(scores, *_BITS[rules.softmax_dtype])

    queries = i * rules.query_block + jnp.arange(rules.query_block) + rules.q_offset
    keys = j * rules.key_block + jnp.arange(rules.key_block)
    is_visible = visible(
        queries,
        keys,
        causal=rules.causal,
        window=rules.window,
        segment_ids=_ids_of_tile(rules.segment_ids, i, rules.query_block),
        kv_segment_ids=_ids_of_tile(rules.kv_segment_ids, j, rules.key_block),
        branch_ids=_ids_of_tile(rules.branch_ids, i, rules.query_block),
        kv_branch_ids=_ids_of_tile(rules.kv_branch_ids, j, rules.key_block),
        positions=_ids_of_tile(rules.positions, i, rules.query_block),
        kv_positions=_ids_of_tile(rules.kv_positions, j, rules.key_block),
        mask=None if rules.mask is None else _tile_of(rules.mask, rules, i, j),
    )
    is_real = keys < rules.kv_length
    scores = jnp.where(is_real if is_visible is None else is_visible & is_real, scores, -jnp.inf)

    dropout_factors: Any = 1.0
    if rules.dropout:
        sequences = jnp.arange(scores.shape[0])
        heads = jnp.arange(scores.shape[1])
        is_kept = attention_keep_mask(rules.seed, rules.dropout, sequences, heads, queries, keys)
        dropout_factors = is_kept.reshape(grouped_shape).astype(scores.dtype) / (1 - rules.dropout)
    return scores.reshape(grouped_shape), softcap_grad, dropout_factors


def _finite(x: Array) -> Array:
    return jnp.where(x == -jnp.inf, 0, x)


@jax.custom_vjp
def _flash(q: Array, k: Array, v: Array, bias: Any, rules: _Rules) -> Any:
    return _forward(q, k, v, bias, rules)[0]


def _forward(q: Array, k: Array, v: Array, bias: Any, rules: _Rules) -> Any:
    """Online softmax. The peak and the total are saved apart: beside a huge bias, a log-sum-exp loses the total."""
    wide = jnp.promote_types(q.dtype, jnp.float32)

    def query_tile(tile: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        i, queries = tile

        def key_tile(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            output, total, former_peak = carry
            scores, _, dropout_factors = _scores(queries, k[j], bias, rules, i, j)
            peak = jnp.maximum(former_peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - _finite(peak))
            decay = jnp.exp(former_peak - _finite(peak))
            update = wide_einsum("bhqk,bhkd->bhqd", (weights * dropout_factors).astype(v.dtype), v[j])
            return output * decay + update, total * decay + weights.sum(-1, keepdims=True), peak

        column = jnp.zeros((*queries.shape[:-1], 1), wide)
        initial = jnp.zeros((*queries.shape[:-1], v.shape[-1]), wide), column, column - jnp.inf
        output, total, peak = _over_key_tiles(rules, i, k.shape[0], key_tile, tuple(match_varying_axes(initial, [q])))
        total = jnp.where(total == 0, 1, total)
        return (output / total).astype(q.dtype), peak, jnp.log(total)

    results = lax.map(query_tile, (jnp.arange(q.shape[0]), q))
    output, peak, log_total = (checkpoint_name(y, "attention") for y in results)
    return (output, peak + log_total), (q, k, v, bias, rules, output, (_finite(peak), log_total))


def _backward(saved: Any, grad_outputs: tuple[Array, Array]) -> Any:
    q, k, v, bias, rules, output, lse = saved
    d_output, d_lse = grad_outputs
    wide = d_lse.dtype
    # d_scores = weights * (d_weights + shift), with one shift for each query.
    shift = d_lse - (d_output.astype(wide) * output.astype(wide)).sum(-1, keepdims=True)

    def query_tile(sums: Any, tile: Any) -> Any:
        i, queries, d_tile, (peak, log_total), tile_shift = tile

        def key_tile(j: Array, carry: Any) -> Any:
            dq, dk, dv, d_bias = carry
            scores, softcap_grad, dropout_factors = _scores(queries, k[j], bias, rules, i, j)
            weights = jnp.exp(jnp.minimum(scores - peak, 0) - log_total)
            d_weights = wide_einsum("bhqd,bhkd->bhqk", d_tile, v[j]) * dropout_factors
            d_scores = weights * (d_weights + tile_shift)
            if bias is not None:
                d_bias = _add_to_tile(d_bias, d_scores, rules, i, j)
            d_scores = (d_scores * softcap_grad * rules.scale).astype(q.dtype)
            dv = dv.at[j].set(
                dv[j] + wide_einsum("bhqd,bhqk->bhdk", d_tile, (weights * dropout_factors).astype(q.dtype))
            )
            dk = dk.at[j].set(dk[j] + wide_einsum("bhqd,bhqk->bhdk", queries, d_scores))
            return dq + wide_einsum("bhqk,bhkd->bhqd", d_scores, k[j]), dk, dv, d_bias

        initial = jnp.zeros_like(queries, wide), *sums
        dq, dk, dv, d_bias = _over_key_tiles(rules, i, k.shape[0], key_tile, initial)
        return (dk, dv, d_bias), dq.astype(q.dtype)

    # dk and dv are summed transposed, so that XLA transposes the small operand and not the scores.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, wide), (k.mT, v.mT, bias))
    (dk, dv, d_bias), dq = lax.scan(query_tile, zeros, (jnp.arange(q.shape[0]), q, d_output, lse, shift))
    dk = dk.mT.astype(k.dtype)
    dv = dv.mT.astype(v.dtype)
    d_bias = None if d_bias is None else d_bias.astype(bias.dtype)
    return dq, dk, dv, d_bias, None


def _add_to_tile(d_bias: Array, d_scores: Array, rules: _Rules, i: Array, j: Array) -> Array:
    broadcast_axes = tuple(axis for axis in range(4) if d_bias.shape[axis] == 1)
    tile = _tile_of(d_bias, rules, i, j) + _by_head(d_scores, rules).sum(broadcast_axes, keepdims=True)
    return lax.dynamic_update_slice(d_bias, tile, _tile_start(d_bias, rules, i, j))


_flash.defvjp(_forward, _backward)
