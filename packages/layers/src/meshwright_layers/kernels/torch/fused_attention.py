"""Packed and windowed attention through an accelerator's own fused kernel (SDPA), a tile of queries at a time.

That kernel takes 16-bit matmuls and keeps its scores in f32, also on a card for which Triton has none. It needs a
dense mask, so the backward pass makes each tile's again, and saves none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.arrays.torch import exact
from meshwright_layers.kernels.torch.attention_tiles import Tile


def tiled_sdpa(
    q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile], mask_of: Callable[[Tile], Tensor], scale: float
) -> Tensor:
    """The tiles must cover all queries, and each query must see some key."""
    output: Tensor = _apply(q, k.view_as(k), v.view_as(v), tiles, mask_of, scale)
    return output


def _operands(q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> list[Tensor]:
    return [q[tile.sequences, tile.queries], k[tile.sequences, tile.keys], v[tile.sequences, tile.keys]]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    group = q.shape[2] // k.shape[2]
    # The kernel of older cards takes no groups of heads.
    k, v = (x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale).transpose(1, 2)


class _TiledSDPA(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile], mask_of: Any, scale: float) -> Tensor:
        ctx.tiles = tiles
        ctx.mask_of = mask_of
        ctx.scale = scale
        ctx.save_for_backward(q, k, v)
        output = q.new_empty((*q.shape[:3], v.shape[3]))
        for tile in tiles:
            tile_q, tile_k, tile_v = _operands(q, k, v, tile)
            output[tile.sequences, tile.queries] = _attend(tile_q, tile_k, tile_v, mask_of(tile), scale)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        dq = torch.empty_like(q)
        dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
        for tile in ctx.tiles:
            tile_q, tile_k, tile_v = (x.detach().requires_grad_() for x in _operands(q, k, v, tile))
            with torch.enable_grad(), exact(q):
                output = _attend(tile_q, tile_k, tile_v, ctx.mask_of(tile), ctx.scale)
            d_tile = d_output[tile.sequences, tile.queries]
            tile_dq, tile_dk, tile_dv = torch.autograd.grad(output, (tile_q, tile_k, tile_v), d_tile)
            dq[tile.sequences, tile.queries] = tile_dq
            dk[tile.sequences, tile.keys].add_(tile_dk)
            dv[tile.sequences, tile.keys].add_(tile_dv)
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None, None


_apply: Any = _TiledSDPA.apply
