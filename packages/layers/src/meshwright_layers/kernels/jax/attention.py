"""Flash attention (Dao, 2023, arXiv:2307.08691) as loops over tiles that XLA compiles once.

Each tile of queries visits only the range of key tiles that it can see.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from meshwright.arrays.jax import contract, device_kind, varying_alike
from meshwright.kernels.masks import kept, visible
from meshwright_layers.kernels import settings

_CPU_TILE = 128
_ACCELERATOR_TILE = 512
_BITS = {"float32": (8, 23), "bfloat16": (8, 7), "float16": (5, 10)}  # Of the exponent and the mantissa.


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["segment_ids", "kv_segment_ids", "mask", "q_offset", "seed"],
    meta_fields=["causal", "window", "softcap", "scale", "dropout", "softmax_dtype", "kv_length", "height", "width"],
)
@dataclass(frozen=True)
class _Rules:
    segment_ids: Any
    kv_segment_ids: Any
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
    height: int
    width: int


def attention(q: Array, k: Array, v: Array, *, bias: Any, return_lse: bool, **arguments: Any) -> tuple[Array, Array]:
    batch, length, heads, _ = q.shape
    kv_length, kv_heads = k.shape[1:3]
    tile = _CPU_TILE if device_kind(q) == "cpu" else _ACCELERATOR_TILE
    height = min(settings.query_block or tile, length)
    width = min(settings.key_block or tile, kv_length)

    def pad(x: Any, *steps: int) -> Any:
        """Pad the last axes to whole tiles, but for those that broadcast."""
        if x is None:
            return None
        tail = [(0, -size % step if size > 1 else 0) for size, step in zip(x.shape[-len(steps) :], steps, strict=True)]
        return jnp.pad(x, [(0, 0)] * (x.ndim - len(steps)) + tail, mode="edge")

    def tiles(x: Any, step: int) -> Any:
        """(batch, length, heads, d) to (tiles, batch, kv_heads, group * step, d)."""
        x = pad(x, step, 1, 1)
        x = x.reshape(batch, x.shape[1] // step, step, *x.shape[2:]).transpose(1, 0, 3, 2, 4)
        return x.reshape(x.shape[0], batch, kv_heads, x.shape[2] // kv_heads * step, x.shape[-1])

    def untile(x: Array) -> Array:
        x = x.reshape(x.shape[0], batch, heads, height, x.shape[-1]).transpose(1, 0, 3, 2, 4)
        return x.reshape(batch, x.shape[1] * height, heads, x.shape[-1])[:, :length]

    for name, steps in (("segment_ids", [height]), ("kv_segment_ids", [width]), ("mask", [height, width])):
        arguments[name] = pad(arguments[name], *steps)
    rules = _Rules(**arguments, kv_length=kv_length, height=height, width=width)
    arrays = tiles(q, height), tiles(k, width), tiles(v, width), pad(bias, height, width)
    q, k, v, bias = varying_alike(arrays, (*arrays, *jax.tree.leaves(rules)))
    output, lse = _flash(q, k, v, bias, rules)
    return untile(output), untile(lse)[..., 0]


def _key_range(rules: _Rules, i: Array, count: int) -> tuple[Array, Array]:
    """The first key tile that query tile `i` can see, and the one after its last."""
    starts = jnp.arange(count) * rules.width
    first = i * rules.height + rules.q_offset
    near = jnp.ones(count, bool)
    if rules.causal:
        near &= starts < first + rules.height
    if rules.window is not None:
        near &= starts + rules.width - 1 > first - rules.window
    if rules.segment_ids is not None:
        own = lax.dynamic_slice_in_dim(rules.segment_ids, i * rules.height, rules.height, 1)
        theirs = rules.kv_segment_ids.reshape(own.shape[0], count, rules.width)
        near &= ((theirs.max(2) >= own.min(1, keepdims=True)) & (theirs.min(2) <= own.max(1, keepdims=True))).any(0)
    return jnp.argmax(near), jnp.where(near.any(), count - jnp.argmax(near[::-1]), 0)


def _corner(x: Array, rules: _Rules, i: Array, j: Array) -> list[Array]:
    return [
        jnp.asarray(at, jnp.int32)
        for at in (0, 0, i * rules.height * (x.shape[2] > 1), j * rules.width * (x.shape[3] > 1))
    ]


def _tile_of(x: Array, rules: _Rules, i: Array, j: Array) -> Array:
    sizes = (*x.shape[:2], min(x.shape[2], rules.height), min(x.shape[3], rules.width))
    return lax.dynamic_slice(x, _corner(x, rules, i, j), sizes)


def _by_head(scores: Array, rules: _Rules) -> Array:
    return scores.reshape(scores.shape[0], scores.shape[1] * scores.shape[2] // rules.height, rules.height, rules.width)


def _scores(q: Array, k: Array, bias: Any, rules: _Rules, i: Array, j: Array) -> tuple[Array, Any, Any]:
    """One tile's masked scores, and the soft-cap's slopes and dropout's factors (1 where unused)."""
    stacked = contract("bhqd,bhkd->bhqk", q, k) * rules.scale
    slopes: Any = 1.0
    factors: Any = 1.0
    if rules.softcap is not None:
        squashed = jnp.tanh(stacked / rules.softcap)
        stacked = rules.softcap * squashed
        slopes = 1 - squashed * squashed
    scores = _by_head(stacked, rules)
    if bias is not None:
        scores += _tile_of(bias, rules, i, j).astype(scores.dtype)
    if rules.softmax_dtype is not None:
        scores = lax.reduce_precision(scores, *_BITS[rules.softmax_dtype])
    queries = i * rules.height + jnp.arange(rules.height) + rules.q_offset
    keys = j * rules.width + jnp.arange(rules.width)

    def segments(ids: Any, at: Array, size: int) -> Any:
        return None if ids is None else lax.dynamic_slice_in_dim(ids, at * size, size, 1)

    seen = visible(
        queries,
        keys,
        causal=rules.causal,
        window=rules.window,
        segment_ids=segments(rules.segment_ids, i, rules.height),
        kv_segment_ids=segments(rules.kv_segment_ids, j, rules.width),
        mask=None if rules.mask is None else _tile_of(rules.mask, rules, i, j),
    )
    real = keys < rules.kv_length
    scores = jnp.where(real if seen is None else seen & real, scores, -jnp.inf)
    if rules.dropout:
        keep = kept(rules.seed, rules.dropout, jnp.arange(scores.shape[0]), jnp.arange(scores.shape[1]), queries, keys)
        factors = keep.reshape(stacked.shape).astype(scores.dtype) / (1 - rules.dropout)
    return scores.reshape(stacked.shape), slopes, factors


def _finite(x: Array) -> Array:
    return jnp.where(x == -jnp.inf, 0, x)


@jax.custom_vjp
def _flash(q: Array, k: Array, v: Array, bias: Any, rules: _Rules) -> Any:
    return _forward(q, k, v, bias, rules)[0]


def _forward(q: Array, k: Array, v: Array, bias: Any, rules: _Rules) -> Any:
    """It keeps the peak and the total apart: beside a huge bias, the log-sum-exp has lost the total."""
    wide = jnp.promote_types(q.dtype, jnp.float32)

    def query_tile(tile: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        i, queries = tile

        def key_tile(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            output, total, former_peak = carry
            scores, _, factors = _scores(queries, k[j], bias, rules, i, j)
            peak = jnp.maximum(former_peak, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - _finite(peak))
            decay = jnp.exp(former_peak - _finite(peak))
            added = contract("bhqk,bhkd->bhqd", (weights * factors).astype(v.dtype), v[j])
            return output * decay + added, total * decay + weights.sum(-1, keepdims=True), peak

        column = jnp.zeros((*queries.shape[:-1], 1), wide)
        start = jnp.zeros((*queries.shape[:-1], v.shape[-1]), wide), column, column - jnp.inf
        output, total, peak = lax.fori_loop(
            *_key_range(rules, i, k.shape[0]), key_tile, tuple(varying_alike(start, [q]))
        )
        total = jnp.where(total == 0, 1, total)
        return (output / total).astype(q.dtype), peak, jnp.log(total)

    results = lax.map(query_tile, (jnp.arange(q.shape[0]), q))
    output, peak, log_total = (checkpoint_name(y, "attention") for y in results)
    return (output, peak + log_total), (q, k, v, bias, rules, output, (_finite(peak), log_total))


def _backward(saved: Any, cotangents: tuple[Array, Array]) -> Any:
    q, k, v, bias, rules, output, lse = saved
    d_output, d_lse = cotangents
    wide = d_lse.dtype
    shift = d_lse - (d_output.astype(wide) * output.astype(wide)).sum(-1, keepdims=True)

    def query_tile(sums: Any, tile: Any) -> Any:
        i, queries, d_tile, (peak, log_total), tile_shift = tile

        def key_tile(j: Array, carry: Any) -> Any:
            dq, dk, dv, d_bias = carry
            scores, slopes, factors = _scores(queries, k[j], bias, rules, i, j)
            weights = jnp.exp(jnp.minimum(scores - peak, 0) - log_total)
            d_scores = weights * (contract("bhqd,bhkd->bhqk", d_tile, v[j]) * factors + tile_shift)
            if bias is not None:
                broadcast = tuple(axis for axis in range(4) if bias.shape[axis] == 1)
                added = _tile_of(d_bias, rules, i, j) + _by_head(d_scores, rules).sum(broadcast, keepdims=True)
                d_bias = lax.dynamic_update_slice(d_bias, added, _corner(bias, rules, i, j))
            d_scores = (d_scores * slopes * rules.scale).astype(q.dtype)
            dv = dv.at[j].set(dv[j] + contract("bhqd,bhqk->bhdk", d_tile, (weights * factors).astype(q.dtype)))
            dk = dk.at[j].set(dk[j] + contract("bhqd,bhqk->bhdk", queries, d_scores))
            return dq + contract("bhqk,bhkd->bhqd", d_scores, k[j]), dk, dv, d_bias

        start = jnp.zeros_like(queries, wide), *sums
        dq, *rest = lax.fori_loop(*_key_range(rules, i, k.shape[0]), key_tile, start)
        return tuple(rest), dq.astype(q.dtype)

    # dk and dv are summed transposed, so that XLA transposes the small operand and not the scores.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, wide), (k.mT, v.mT, bias))
    (dk, dv, d_bias), dq = lax.scan(query_tile, zeros, (jnp.arange(q.shape[0]), q, d_output, lse, shift))
    return dq, dk.mT.astype(k.dtype), dv.mT.astype(v.dtype), None if d_bias is None else d_bias.astype(bias.dtype), None


_flash.defvjp(_forward, _backward)
