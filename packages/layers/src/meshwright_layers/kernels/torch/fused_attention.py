"""Packed and windowed attention through an accelerator's own fused kernel, a tile of queries at a time.

That kernel takes 16-bit products and keeps its scores in f32, also on a card for which Triton has none. It needs a
dense mask, so the backward pass makes each tile's again, and keeps none.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.arrays.torch import exact


class Tile(Protocol):
    @property
    def rows(self) -> slice: ...
    @property
    def queries(self) -> slice: ...
    @property
    def keys(self) -> slice: ...


def in_tiles(
    q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile], seen: Callable[[Any], Tensor], scale: float
) -> Tensor:
    """The tiles cover all queries, each of which sees some key. `seen` gives a tile's mask."""
    output: Tensor = _apply(q, k.view_as(k), v.view_as(v), tiles, seen, scale)
    return output


def _parts(q: Tensor, k: Tensor, v: Tensor, tile: Tile) -> list[Tensor]:
    return [q[tile.rows, tile.queries], k[tile.rows, tile.keys], v[tile.rows, tile.keys]]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> Tensor:
    group = q.shape[2] // k.shape[2]
    # The kernel of older cards takes no groups of heads.
    k, v = (x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale).transpose(1, 2)


class _InTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiles: Sequence[Tile], seen: Any, scale: float) -> Tensor:
        ctx.tiles = tiles
        ctx.seen = seen
        ctx.scale = scale
        ctx.save_for_backward(q, k, v)
        output = q.new_empty((*q.shape[:3], v.shape[3]))
        for tile in tiles:
            own_q, own_k, own_v = _parts(q, k, v, tile)
            output[tile.rows, tile.queries] = _attend(own_q, own_k, own_v, seen(tile), scale)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        dq = torch.empty_like(q)
        dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
        for tile in ctx.tiles:
            own_q, own_k, own_v = (x.detach().requires_grad_() for x in _parts(q, k, v, tile))
            with torch.enable_grad(), exact(q):
                output = _attend(own_q, own_k, own_v, ctx.seen(tile), ctx.scale)
            found = torch.autograd.grad(output, (own_q, own_k, own_v), d_output[tile.rows, tile.queries])
            dq[tile.rows, tile.queries] = found[0]
            dk[tile.rows, tile.keys].add_(found[1])
            dv[tile.rows, tile.keys].add_(found[2])
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None, None


_apply: Any = _InTiles.apply
