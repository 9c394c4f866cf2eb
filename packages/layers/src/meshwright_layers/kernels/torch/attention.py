"""Attention as batched matmuls over tiles of queries, each against only the keys that it can see.

Nothing of size queries x keys is saved: the backward pass computes a tile's probabilities again.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.arrays import widen
from meshwright.arrays.torch import exact, is_concrete, selective_checkpointing
from meshwright.arrays.torch.host_copies import host_copy
from meshwright_layers.kernels import settings
from meshwright_layers.kernels.torch.attention_tiles import Rules, Tile, tile_mask, tile_softmax
from meshwright_layers.kernels.torch.fused_attention import tiled_sdpa

# Queries in a tile, and its most scores: a CPU's tile stays in cache, a GPU's outlasts its launch.
_CPU_TILE = (128, 2**20)
_GPU_TILE = (512, 2**26)
# Key ranges are rounded to this, since oneDNN builds a kernel for every new shape.
_KEY_STEP = 64
# For wider heads PyTorch has no flash kernel. With grouped heads it would then keep all the scores.
_MAX_FLASH_WIDTH = 256


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None,
    branch_ids: Tensor | None = None,
    positions: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, Any]:
    """The output, and the log-sum-exp if it is asked for."""
    arguments["q_offset"] = int(arguments["q_offset"])
    rules = Rules(**arguments, branch_ids=branch_ids, positions=positions)
    if not q.is_cpu and bias is None and _sdpa_can_serve(rules, q):
        if _needs_no_mask(rules, q, k) and q.shape[3] <= _MAX_FLASH_WIDTH:
            return _sdpa(q, k, v, rules), None
        is_eager = not (torch.compiler.is_compiling() or selective_checkpointing.is_on)
        if is_eager and _each_query_sees_itself(rules, q, k):
            mask_of = partial(tile_mask, rules, q.device)
            return tiled_sdpa(q, k, v, list(_tiles(q, k, rules)), mask_of, rules.scale), None
    dtype = q.dtype
    can_overflow = dtype == torch.float16
    needs_other_scores = dtype == torch.bfloat16 and rules.softmax_dtype not in (None, "bfloat16")
    if can_overflow or needs_other_scores:
        q = q.float()
        k = k.float()
        v = v.float()
    # Views, because torch.compile refuses a Function that is given one tensor twice.
    output, lse = _apply(q, k.view_as(k), v.view_as(v), bias, rules)
    return output.to(dtype), lse if rules.return_lse else None


def _sdpa_can_serve(rules: Rules, q: Tensor) -> bool:
    """Whether an accelerator's fused `scaled_dot_product_attention` has all that the call needs."""
    if q.dtype not in (torch.float16, torch.bfloat16) or rules.softmax_dtype not in (None, "float32"):
        return False
    if settings.query_block or settings.key_block:
        return False
    return rules.mask is None and rules.softcap is None and not rules.dropout and not rules.return_lse


def _needs_no_mask(rules: Rules, q: Tensor, k: Tensor) -> bool:
    is_aligned = not rules.causal or (rules.q_offset == 0 and q.shape[1] == k.shape[1])
    return is_aligned and rules.window is None and rules.segment_ids is None and rules.branch_ids is None


def _each_query_sees_itself(rules: Rules, q: Tensor, k: Tensor) -> bool:
    """No mask then hides all the keys of a query."""
    has_same_branches = rules.kv_branch_ids is rules.branch_ids and rules.kv_positions is rules.positions
    has_same_ids = has_same_branches and rules.kv_segment_ids is rules.segment_ids
    return rules.q_offset == 0 and q.shape[1] == k.shape[1] and has_same_ids


def _sdpa(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
    is_grouped = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    output = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=rules.causal, scale=rules.scale, enable_gqa=is_grouped
    )
    return output.transpose(1, 2)


def _tiles(q: Tensor, k: Tensor, rules: Rules) -> Iterator[Tile]:
    """The tiles in which some query may see some key."""
    batch, length, heads, _ = q.shape
    kv_length = k.shape[1]
    query_block, most_scores = _CPU_TILE if q.is_cpu else _GPU_TILE
    query_block = settings.query_block or query_block
    key_step = settings.key_block or _KEY_STEP
    batch_step = max(1, most_scores // (heads * min(query_block, length) * kv_length))
    query_ids = key_ids = None
    if rules.segment_ids is not None and rules.kv_segment_ids is not None and is_concrete(q):
        query_ids = _on_host(rules.segment_ids)
        key_ids = _on_host(rules.kv_segment_ids)
    query_positions = key_positions = None
    if rules.positions is not None and rules.kv_positions is not None and is_concrete(q):
        query_positions = _on_host(rules.positions)
        key_positions = _on_host(rules.kv_positions)
    index_window = rules.window if rules.positions is None else None
    for batch_start in range(0, batch, batch_step):
        sequences = slice(batch_start, min(batch_start + batch_step, batch))
        for start in range(0, length, query_block):
            queries = slice(start, min(start + query_block, length))
            first = 0 if index_window is None else max(0, start + rules.q_offset - index_window + 1)
            stop = min(kv_length, queries.stop + rules.q_offset) if rules.causal else kv_length
            if query_ids is not None and key_ids is not None and first < stop:
                first, stop = _narrow_to_segments(query_ids[sequences, queries], key_ids[sequences], first, stop)
            if query_positions is not None and key_positions is not None and first < stop:
                distances = (
                    query_positions[sequences, queries].min(1, keepdims=True) - key_positions[sequences, first:stop]
                )
                first, stop = _narrow_to(distances < rules.window, first)
            if first < stop:
                keys = slice(first - first % key_step, min(kv_length, stop + -stop % key_step))
                yield Tile(sequences, queries, keys)


def _narrow_to_segments(query_ids: Any, key_ids: Any, first: int, stop: int) -> tuple[int, int]:
    """Narrow a range of keys to those whose segment ids lie between the queries' least and greatest."""
    key_ids = key_ids[:, first:stop]
    may_match = (key_ids >= query_ids.min(1, keepdims=True)) & (key_ids <= query_ids.max(1, keepdims=True))
    return _narrow_to(may_match, first)


def _narrow_to(may_match: Any, first: int) -> tuple[int, int]:
    """The range of the keys that have True in some sequence. `may_match` is (sequences, keys from `first` on)."""
    (offsets,) = may_match.any(0).nonzero()
    if not offsets.size:
        return 0, 0
    return first + int(offsets[0]), first + int(offsets[-1]) + 1


def _on_host(x: Tensor) -> Any:
    copy = host_copy(x)
    return (x.cpu() if copy is None else copy).numpy()


def _stack_groups(x: Tensor, kv_heads: int) -> Tensor:
    """(sequences, queries, heads, d) to (sequences * kv_heads, group * queries, d): one matmul for each key head."""
    return x.transpose(1, 2).reshape(x.shape[0] * kv_heads, -1, x.shape[3])


def _store(destination: Tensor, tile: Tile, stacked: Tensor) -> None:
    """The inverse of `_stack_groups`, into a tile's place."""
    place = destination[tile.sequences, tile.queries].transpose(1, 2)
    place.copy_(stacked.view(place.shape))


def _operands(q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
    """A tile's queries, keys and values, with one matrix for each key head."""
    keys, values = (x[tile.sequences, tile.keys].transpose(1, 2).flatten(0, 1).contiguous() for x in (k, v))
    return _stack_groups(q[tile.sequences, tile.queries], k.shape[2]), keys, values


def _empty(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of queries that see no key."""
    lse = torch.full(q.shape[:3], -math.inf, dtype=widen(q[:0]).dtype, device=q.device)
    return q.new_zeros((*q.shape[:3], v.shape[3])), lse


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Any, rules: Rules, tiles: Iterable[Tile]) -> tuple[Tensor, Tensor]:
    output, lse = _empty(q, v)
    for tile in tiles:
        queries, keys, values = _operands(q, k, v, tile)
        probabilities, dropout_factors, _, tile_lse = tile_softmax(queries, keys, bias, rules, tile, backward=False)
        if dropout_factors is not None:
            probabilities.mul_(dropout_factors)
        _store(output, tile, torch.bmm(probabilities, values))
        if tile_lse is not None:
            _store(lse, tile, tile_lse)
    return output, lse


def _as_one_op(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    """Selective gradient checkpointing can then save the result, and never the tiles' scores."""
    rules = Rules(*fields)
    return _attend(q, k, v, bias, rules, _tiles(q, k, rules))


torch.library.define(
    "meshwright::portable_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? bias, bool causal, int? window, Tensor? segment_ids, "
    "Tensor? kv_segment_ids, Tensor? mask, float? softcap, float scale, int q_offset, float dropout, Tensor? seed, "
    "bool return_lse, str? softmax_dtype, Tensor? branch_ids, Tensor? kv_branch_ids, Tensor? positions, "
    "Tensor? kv_positions) -> (Tensor, Tensor)",
)
torch.library.impl("meshwright::portable_attention", "default", _as_one_op)
torch.library.register_fake("meshwright::portable_attention", lambda q, k, v, *rest: _empty(q, v))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
        ctx.rules = rules
        ctx.tiles = list(_tiles(q, k, rules))
        if not torch.compiler.is_dynamo_compiling() and selective_checkpointing.is_on:
            seed = None if rules.seed is None else torch.as_tensor(rules.seed)
            fields = vars(rules) | {"seed": seed}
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
                d_tile = _stack_groups(d_output[tile.sequences, tile.queries], kv_heads)
                tile_shift = _stack_groups(shift[tile.sequences, tile.queries], kv_heads)
                probabilities, dropout_factors, softcap_grad, _ = tile_softmax(
                    queries, keys, bias, rules, tile, backward=True
                )
                if dropout_factors is None:
                    d_scores = torch.baddbmm(tile_shift, d_tile, values.mT).mul_(probabilities)
                else:
                    d_scores = torch.bmm(d_tile, values.mT).mul_(dropout_factors).add_(tile_shift).mul_(probabilities)
                    probabilities.mul_(dropout_factors)
                dk_tile = dk[tile.sequences, :, tile.keys]
                dv_tile = dv[tile.sequences, :, tile.keys]
                dv_tile.add_(torch.bmm(probabilities.mT, d_tile).view(dv_tile.shape))
                if d_bias is not None:
                    by_head = widen(d_scores).view(dk_tile.shape[0], q.shape[2], -1, keys.shape[1])
                    tile.of(d_bias).add_(by_head.sum_to_size(tile.of(d_bias).shape))
                if softcap_grad is not None:
                    d_scores.mul_(softcap_grad)
                dk_tile.add_(torch.bmm(d_scores.mT, queries).view(dk_tile.shape), alpha=rules.scale)
                _store(dq, tile, torch.baddbmm(q.new_empty(()), d_scores, keys, beta=0, alpha=rules.scale))
        d_bias = None if d_bias is None else d_bias.to(bias.dtype)
        return dq, dk.transpose(1, 2).to(k.dtype), dv.transpose(1, 2).to(v.dtype), d_bias, None


_apply: Any = _Attention.apply
