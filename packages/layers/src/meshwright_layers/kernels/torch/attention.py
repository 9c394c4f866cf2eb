"""Attention as batched products over tiles of queries, each against only the keys that it can see.

Nothing of size queries x keys is kept: the backward pass computes a tile's probabilities again.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.arrays import widen
from meshwright.arrays.torch import exact, is_concrete, selecting
from meshwright.arrays.torch.host_copies import host_copy
from meshwright.kernels.masks import kept, visible
from meshwright_layers.kernels import settings
from meshwright_layers.kernels.torch.fused_attention import in_tiles

# Queries in a tile, and its most scores: a CPU's tile stays in cache, a GPU's outlasts its launch.
_CPU_TILE = (128, 2**20)
_GPU_TILE = (512, 2**26)
# Key ranges are rounded to this, since oneDNN builds a kernel for every new shape.
_KEY_STEP = 64


@dataclass(frozen=True)
class _Rules:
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


@dataclass(frozen=True)
class _Tile:
    rows: slice
    queries: slice
    keys: slice

    def of(self, x: Tensor) -> Tensor:
        """This tile of an array that broadcasts to (batch, heads, queries, keys)."""
        index = (self.rows, slice(None), self.queries, self.keys)
        return x[tuple(part if size > 1 else slice(None) for part, size in zip(index, x.shape, strict=True))]


def attention(q: Tensor, k: Tensor, v: Tensor, *, bias: Tensor | None, **arguments: Any) -> tuple[Tensor, Any]:
    rules = _Rules(**{**arguments, "q_offset": int(arguments["q_offset"])})
    if not q.is_cpu and bias is None and _is_plain(rules, q, k):
        grouped = q.shape[2] != k.shape[2]
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=rules.causal, scale=rules.scale, enable_gqa=grouped
        )
        return output.transpose(1, 2), None
    if not q.is_cpu and bias is None and _sees_itself(rules, q, k):
        return in_tiles(q, k, v, list(_tiles(q, k, rules)), partial(_seen, rules, q.device), rules.scale), None
    dtype = q.dtype
    # In f16, scores can overflow.
    if dtype == torch.float16 or (dtype == torch.bfloat16 and rules.softmax_dtype not in (None, "bfloat16")):
        q = q.float()
        k = k.float()
        v = v.float()
    # Views, because torch.compile refuses a Function that is given one tensor twice.
    output, lse = _apply(q, k.view_as(k), v.view_as(v), bias, rules)
    return output.to(dtype), lse if rules.return_lse else None


def _is_plain(rules: _Rules, q: Tensor, k: Tensor) -> bool:
    """Whether an accelerator's fused attention serves the call with no mask."""
    aligned = not rules.causal or (rules.q_offset == 0 and q.shape[1] == k.shape[1])
    return _can_be_fused(rules, q) and aligned and rules.window is None and rules.segment_ids is None


def _sees_itself(rules: _Rules, q: Tensor, k: Tensor) -> bool:
    """Whether it serves the call with masks, none of which hides a whole row."""
    aligned = rules.q_offset == 0 and q.shape[1] == k.shape[1] and rules.kv_segment_ids is rules.segment_ids
    is_eager = not (torch.compiler.is_compiling() or selecting.is_on)
    return is_eager and _can_be_fused(rules, q) and aligned


def _can_be_fused(rules: _Rules, q: Tensor) -> bool:
    half = q.dtype in (torch.float16, torch.bfloat16)
    usual = rules.softmax_dtype in (None, "float32") and not (settings.query_block or settings.key_block)
    return half and usual and rules.mask is None and rules.softcap is None and not (rules.dropout or rules.return_lse)


def _tiles(q: Tensor, k: Tensor, rules: _Rules) -> Iterator[_Tile]:
    batch, length, heads, _ = q.shape
    kv_length = k.shape[1]
    height, most = _CPU_TILE if q.is_cpu else _GPU_TILE
    height = settings.query_block or height
    step = settings.key_block or _KEY_STEP
    row_step = max(1, most // (heads * min(height, length) * kv_length))
    segments = None
    if rules.segment_ids is not None and rules.kv_segment_ids is not None and is_concrete(q):
        segments = _on_host(rules.segment_ids), _on_host(rules.kv_segment_ids)
    for row in range(0, batch, row_step):
        for start in range(0, length, height):
            rows = slice(row, min(row + row_step, batch))
            queries = slice(start, min(start + height, length))
            first = 0 if rules.window is None else max(0, start + rules.q_offset - rules.window + 1)
            last = min(kv_length, queries.stop + rules.q_offset) if rules.causal else kv_length
            if segments is not None and first < last:
                own = segments[0][rows, queries]
                theirs = segments[1][rows, first:last]
                near = (
                    ((theirs >= own.min(1, keepdims=True)) & (theirs <= own.max(1, keepdims=True))).any(0).nonzero()[0]
                )
                first, last = (first + int(near[0]), first + int(near[-1]) + 1) if near.size else (0, 0)
            if first < last:
                yield _Tile(rows, queries, slice(first - first % step, min(kv_length, last + -last % step)))


def _on_host(x: Tensor) -> Any:
    copy = host_copy(x)
    return (x.cpu() if copy is None else copy).numpy()


def _stack_groups(x: Tensor, kv_heads: int) -> Tensor:
    """(rows, queries, heads, d) to (rows * kv_heads, group * queries, d): one product per key head."""
    return x.transpose(1, 2).reshape(x.shape[0] * kv_heads, -1, x.shape[3])


def _store(whole: Tensor, tile: _Tile, stacked: Tensor) -> None:
    """The inverse of `_stack_groups`, into a tile's place."""
    place = whole[tile.rows, tile.queries].transpose(1, 2)
    place.copy_(stacked.view(place.shape))


def _probabilities(
    q: Tensor, k: Tensor, bias: Tensor | None, rules: _Rules, tile: _Tile, backward: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A tile's softmax and dropout factors; and backward its soft-cap slopes, forward its log-sum-exp."""
    stacked = torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=rules.scale / (rules.softcap or 1))
    scores = stacked.view(_size(tile.rows), -1, _size(tile.queries), _size(tile.keys))
    extra = None
    if rules.softcap is not None:
        scores = widen(scores).tanh_()
        extra = (1 - scores.square()).view(stacked.shape) if backward else None
        scores.mul_(rules.softcap)
    if bias is not None:
        scores = widen(scores).add_(tile.of(bias))
    if rules.softmax_dtype is not None:
        scores = scores.to(getattr(torch, rules.softmax_dtype)).to(scores.dtype)
    may_be_empty = _hide(scores, rules, tile) or bias is not None
    if rules.return_lse and not backward:
        extra = widen(scores).logsumexp(-1)
    probabilities = scores.softmax(-1)
    if may_be_empty:
        empty = scores.amax(-1, keepdim=True) == -math.inf
        if not (q.is_cpu and is_concrete(q)) or empty.any():
            probabilities.masked_fill_(empty, 0)
    factors = None
    if rules.dropout:
        rows = _indices(tile.rows, q)
        heads = _indices(slice(0, scores.shape[1]), q)
        keep = kept(
            rules.seed, rules.dropout, rows, heads, _indices(tile.queries, q) + rules.q_offset, _indices(tile.keys, q)
        )
        factors = keep.view(stacked.shape).to(widen(q[:0]).dtype) / (1 - rules.dropout)
    return probabilities.to(q.dtype).view(stacked.shape), factors, extra


def _hide(scores: Tensor, rules: _Rules, tile: _Tile) -> bool:
    """Add -inf to the hidden pairs, which a CPU does faster than filling. Say if a query may be left with none."""
    if rules.window is None and rules.segment_ids is None and rules.mask is None:
        if rules.causal:  # Only the keys from the tile's first query on need a mask.
            diagonal = tile.queries.start + rules.q_offset - tile.keys.start
            edge = scores[..., max(0, diagonal) :]
            edge.add_(edge.new_full(edge.shape[2:], -math.inf).triu_(min(0, diagonal) + 1))
        return rules.causal and rules.q_offset < 0
    scores.add_(1 - _seen(rules, scores.device, tile).to(scores.dtype).reciprocal_())
    return True


def _seen(rules: _Rules, device: torch.device, tile: _Tile) -> Any:
    return visible(
        torch.arange(tile.queries.start, tile.queries.stop, device=device) + rules.q_offset,
        torch.arange(tile.keys.start, tile.keys.stop, device=device),
        causal=rules.causal,
        window=rules.window,
        segment_ids=None if rules.segment_ids is None else rules.segment_ids[tile.rows, tile.queries],
        kv_segment_ids=None if rules.kv_segment_ids is None else rules.kv_segment_ids[tile.rows, tile.keys],
        mask=None if rules.mask is None else tile.of(rules.mask),
    )


def _size(part: slice) -> Any:
    return part.stop - part.start


def _indices(part: slice, like: Tensor) -> Tensor:
    return torch.arange(part.start, part.stop, device=like.device)


def _operands(q: Tensor, k: Tensor, v: Tensor, tile: _Tile) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = (x[tile.rows, tile.keys].transpose(1, 2).flatten(0, 1).contiguous() for x in (k, v))
    return _stack_groups(q[tile.rows, tile.queries], k.shape[2]), keys, values


def _empty(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The results of queries that see no key."""
    lse = torch.full(q.shape[:3], -math.inf, dtype=widen(q[:0]).dtype, device=q.device)
    return q.new_zeros((*q.shape[:3], v.shape[3])), lse


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Any, rules: _Rules, tiles: Iterable[_Tile]) -> tuple[Tensor, Tensor]:
    output, lse = _empty(q, v)
    for tile in tiles:
        queries, keys, values = _operands(q, k, v, tile)
        probabilities, factors, tile_lse = _probabilities(queries, keys, bias, rules, tile, backward=False)
        _store(output, tile, torch.bmm(probabilities if factors is None else probabilities.mul_(factors), values))
        if tile_lse is not None:
            _store(lse, tile, tile_lse)
    return output, lse


def _as_one_op(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    """A recomputed block can then keep the result, and never the tiles' scores."""
    return _attend(q, k, v, bias, rules := _Rules(*fields), _tiles(q, k, rules))


torch.library.define(
    "meshwright::portable_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? bias, bool causal, int? window, Tensor? segment_ids, "
    "Tensor? kv_segment_ids, Tensor? mask, float? softcap, float scale, int q_offset, float dropout, Tensor? seed, "
    "bool return_lse, str? softmax_dtype) -> (Tensor, Tensor)",
)
torch.library.impl("meshwright::portable_attention", "default", _as_one_op)
torch.library.register_fake("meshwright::portable_attention", lambda q, k, v, *rest: _empty(q, v))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, rules: _Rules) -> tuple[Tensor, Tensor]:
        ctx.rules = rules
        ctx.tiles = list(_tiles(q, k, rules))
        if not torch.compiler.is_dynamo_compiling() and selecting.is_on:
            fields = vars(rules) | {"seed": None if rules.seed is None else torch.as_tensor(rules.seed)}
            output, lse = torch.ops.meshwright.portable_attention(q, k, v, bias, *fields.values())
        else:
            output, lse = _attend(q, k, v, bias, rules, ctx.tiles)
        ctx.save_for_backward(q, k, v, bias, output)
        return output, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, output = ctx.saved_tensors
        rules = ctx.rules
        kv_heads = k.shape[2]
        # d_scores = probabilities * (d_probabilities + shift), with one shift for each query.
        shift = (d_lse - (widen(d_output) * widen(output)).sum(-1)).to(q.dtype).unsqueeze(-1)
        dq = torch.zeros_like(q)
        dk, dv = (d_lse.new_zeros(x.transpose(1, 2).shape) for x in (k, v))
        d_bias = d_lse.new_zeros(bias.shape) if ctx.needs_input_grad[3] else None
        with exact(q):
            for tile in ctx.tiles:
                queries, keys, values = _operands(q, k, v, tile)
                d_tile, tile_shift = (_stack_groups(x[tile.rows, tile.queries], kv_heads) for x in (d_output, shift))
                probabilities, factors, slopes = _probabilities(queries, keys, bias, rules, tile, backward=True)
                if factors is None:
                    d_scores = torch.baddbmm(tile_shift, d_tile, values.mT).mul_(probabilities)
                else:
                    d_scores = torch.bmm(d_tile, values.mT).mul_(factors).add_(tile_shift).mul_(probabilities)
                    probabilities.mul_(factors)
                dk_tile = dk[tile.rows, :, tile.keys]
                dv_tile = dv[tile.rows, :, tile.keys]
                dv_tile.add_(torch.bmm(probabilities.mT, d_tile).view(dv_tile.shape))
                if d_bias is not None:
                    by_head = widen(d_scores).view(dk_tile.shape[0], q.shape[2], -1, keys.shape[1])
                    tile.of(d_bias).add_(by_head.sum_to_size(tile.of(d_bias).shape))
                if slopes is not None:
                    d_scores.mul_(slopes)
                dk_tile.add_(torch.bmm(d_scores.mT, queries).view(dk_tile.shape), alpha=rules.scale)
                _store(dq, tile, torch.baddbmm(q.new_empty(()), d_scores, keys, beta=0, alpha=rules.scale))
        d_bias = None if d_bias is None else d_bias.to(bias.dtype)
        return dq, dk.transpose(1, 2).to(k.dtype), dv.transpose(1, 2).to(v.dtype), d_bias, None


_apply: Any = _Attention.apply
