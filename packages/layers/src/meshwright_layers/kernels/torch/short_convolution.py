"""The short convolution as sums in place, with channels last. The backward pass keeps only the inputs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.arrays import widen
from meshwright.kernels.convolution import convolve
from meshwright.kernels.segments import reaches_back


def short_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, segment_ids: Tensor | None, *, activation: str | None
) -> Any:
    if torch.compiler.is_compiling():  # The compiler fuses the definition into one pass.
        return convolve(x, weight, bias, segment_ids, activation=activation)
    return _apply(x, weight, bias, segment_ids, activation)


def _taps(weight: Tensor, x: Tensor) -> Tensor:
    """(size, channels), in the dtype of `x`. Row s multiplies the token s steps back."""
    return weight.flip(1).T.to(x.dtype).contiguous()


def _earlier(x: Tensor, size: int, segment_ids: Tensor | None) -> Iterator[tuple[int, Tensor]]:
    """For each number of steps, what the tokens from that one on see so far back."""
    for steps in range(1, min(size, x.shape[1])):
        yield steps, _within_segments(x[:, :-steps], segment_ids, steps)


def _within_segments(pairs: Tensor, segment_ids: Tensor | None, steps: int) -> Tensor:
    """`pairs` has a row for every two tokens that are `steps` apart. Zero those that lie in different segments."""
    return pairs if segment_ids is None else pairs * reaches_back(segment_ids, steps)[:, steps:, None].to(pairs.dtype)


def _convolve(x: Tensor, taps: Tensor, bias: Tensor | None, segment_ids: Tensor | None) -> Tensor:
    y = x * taps[0] if bias is None else torch.addcmul(bias.to(x.dtype), x, taps[0])
    for steps, earlier in _earlier(x, len(taps), segment_ids):
        y[:, steps:].addcmul_(earlier, taps[steps])
    return y


class _ShortConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, segment_ids: Any, activation: str | None) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x, weight, bias, segment_ids)
        wide = widen(x)
        y = _convolve(wide, _taps(weight, wide), bias, segment_ids)
        return (torch.nn.functional.silu(y, inplace=True) if activation else y).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, segment_ids = ctx.saved_tensors
        wide = widen(x)
        dy = widen(dy)
        taps = _taps(weight, wide)
        if ctx.activation:
            dy = torch.ops.aten.silu_backward(dy, _convolve(wide, taps, bias, segment_ids))
        dx = dy * taps[0]
        for steps in range(1, min(len(taps), x.shape[1])):
            dx[:, :-steps].addcmul_(_within_segments(dy[:, steps:], segment_ids, steps), taps[steps])
        d_weight = None
        if ctx.needs_input_grad[1]:
            d_weight = torch.zeros_like(weight)
            for steps, earlier in [(0, wide), *_earlier(wide, len(taps), segment_ids)]:
                d_weight[:, -1 - steps] = (dy[:, steps:] * earlier).sum((0, 1))
        d_bias = dy.sum((0, 1)).to(bias.dtype) if ctx.needs_input_grad[2] else None
        return dx.to(x.dtype), d_weight, d_bias, None, None


_apply: Any = _ShortConvolution.apply
