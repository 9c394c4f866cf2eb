"""One tile of the portable attention: its place, its mask and its probabilities."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.arrays import widen
from meshwright.arrays.torch import is_concrete
from meshwright.kernels.masks import attention_keep_mask, visible


@dataclass(frozen=True)
class Rules:
    """The arguments of `ops.attention` that get no gradient, in the order of the custom op's schema."""

    causal: bool
    window: int | None
    segment_ids: Tensor | None
    kv_segment_ids: Tensor | None
    mask: Tensor | None
    softcap: float | None
    scale: float
    q_offset: int
    dropout: float
    seed: Any
    return_lse: bool
    softmax_dtype: str | None
    branch_ids: Tensor | None = None
    kv_branch_ids: Tensor | None = None
    positions: Tensor | None = None
    kv_positions: Tensor | None = None


@dataclass(frozen=True)
class Tile:
    """Some queries of some sequences of the batch, and a range that has all the keys that they may see."""

    sequences: slice
    queries: slice
    keys: slice

    def of(self, x: Tensor) -> Tensor:
        """This tile of an array that broadcasts to (batch, heads, queries, keys)."""
        index = (self.sequences, slice(None), self.queries, self.keys)
        return x[tuple(span if size > 1 else slice(None) for span, size in zip(index, x.shape, strict=True))]


class Softmax(NamedTuple):
    """A tile's softmax, as (sequences * kv_heads, group * queries, keys). What the call does not need is None.

    Attributes:
        probabilities: Before dropout, in the dtype of the queries.
        dropout_factors: What multiplies each probability.
        softcap_grad: For the backward pass, the derivative of the soft cap.
        lse: For the forward pass, each query's log-sum-exp, as (sequences, heads, queries).
    """

    probabilities: Tensor
    dropout_factors: Tensor | None
    softcap_grad: Tensor | None
    lse: Tensor | None


def tile_softmax(q: Tensor, k: Tensor, bias: Tensor | None, rules: Rules, tile: Tile, *, backward: bool) -> Softmax:
    """`q` and `k` are the tile's own, with one matrix for each key head. `bias` is the whole call's."""
    scores = torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=rules.scale / (rules.softcap or 1))
    grouped_shape = scores.shape
    scores = scores.view(_size(tile.sequences), -1, _size(tile.queries), _size(tile.keys))
    softcap_grad = None
    if rules.softcap is not None:
        scores = widen(scores).tanh_()
        if backward:
            softcap_grad = (1 - scores.square()).view(grouped_shape)
        scores.mul_(rules.softcap)
    if bias is not None:
        scores = widen(scores).add_(tile.of(bias))
    if rules.softmax_dtype is not None:
        scores = scores.to(getattr(torch, rules.softmax_dtype)).to(scores.dtype)
    _mask_in_place(scores, rules, tile)

    lse = widen(scores).logsumexp(-1) if rules.return_lse and not backward else None
    probabilities = scores.softmax(-1)
    if bias is not None or _may_hide_all_keys(rules):
        sees_nothing = scores.amax(-1, keepdim=True) == -math.inf
        is_cheap_to_check = q.is_cpu and is_concrete(q)
        if not is_cheap_to_check or sees_nothing.any():
            probabilities.masked_fill_(sees_nothing, 0)

    dropout_factors = None
    if rules.dropout:
        sequences = _indices(tile.sequences, q.device)
        heads = _indices(slice(0, scores.shape[1]), q.device)
        queries = _indices(tile.queries, q.device) + rules.q_offset
        is_kept = attention_keep_mask(
            rules.seed, rules.dropout, sequences, heads, queries, _indices(tile.keys, q.device)
        )
        dropout_factors = is_kept.view(grouped_shape).to(widen(q[:0]).dtype) / (1 - rules.dropout)
    return Softmax(probabilities.to(q.dtype).view(grouped_shape), dropout_factors, softcap_grad, lse)


def tile_mask(rules: Rules, device: torch.device, tile: Tile) -> Any:
    """True where a query of the tile may see a key."""

    def part(ids: Tensor | None, tokens: slice) -> Tensor | None:
        return None if ids is None else ids[tile.sequences, tokens]

    return visible(
        _indices(tile.queries, device) + rules.q_offset,
        _indices(tile.keys, device),
        causal=rules.causal,
        window=rules.window,
        segment_ids=part(rules.segment_ids, tile.queries),
        kv_segment_ids=part(rules.kv_segment_ids, tile.keys),
        branch_ids=part(rules.branch_ids, tile.queries),
        kv_branch_ids=part(rules.kv_branch_ids, tile.keys),
        positions=part(rules.positions, tile.queries),
        kv_positions=part(rules.kv_positions, tile.keys),
        mask=None if rules.mask is None else tile.of(rules.mask),
    )


def _mask_in_place(scores: Tensor, rules: Rules, tile: Tile) -> None:
    """Add -inf to the hidden pairs, which a CPU does faster than filling."""
    if _needs_dense_mask(rules):
        # 1 - 1 / x takes True to 0, and False to -inf.
        scores.add_(1 - tile_mask(rules, scores.device, tile).to(scores.dtype).reciprocal_())
    elif rules.causal:  # Only the keys from the tile's first query on need a mask.
        diagonal = tile.queries.start + rules.q_offset - tile.keys.start
        edge = scores[..., max(0, diagonal) :]
        edge.add_(edge.new_full(edge.shape[2:], -math.inf).triu_(min(0, diagonal) + 1))


def _needs_dense_mask(rules: Rules) -> bool:
    return any(rule is not None for rule in (rules.window, rules.segment_ids, rules.branch_ids, rules.mask))


def _may_hide_all_keys(rules: Rules) -> bool:
    return _needs_dense_mask(rules) or (rules.causal and rules.q_offset < 0)


def _size(span: slice) -> Any:
    return span.stop - span.start


def _indices(span: slice, device: torch.device) -> Tensor:
    return torch.arange(span.start, span.stop, device=device)
