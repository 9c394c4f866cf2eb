"""The head and its loss, over chunks of tokens, so that the full logits never exist.

With a frozen head, a token's gradient is its expected weight row less its target's row. The forward
pass finds those while it has the probabilities, which saves computing the logits a second time.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.arrays import widen
from meshwright.arrays.torch import exact
from meshwright_layers.kernels import settings

# Logits in a chunk, and the fewest tokens for which a product still runs at full rate.
_CPU_CHUNK = 2**23
_GPU_CHUNK = 2**27
_FEWEST_TOKENS = 128


def linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, *, bias: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    head_trains = weight.requires_grad or (bias is not None and bias.requires_grad)
    early = torch.is_grad_enabled() and x.requires_grad and not head_trains
    picked, lse = _apply(x, weight.to(x.dtype), bias, targets.long(), scale, softcap, early)
    return picked, lse


def _chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float, softcap: float | None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor, Tensor]]:
    """Each chunk's tokens, target logits and log-sum-exp; the slopes of the log-sum-exp and of the
    target logit in the raw logits; and a scratch array of the chunk's size in the dtype of `x`.

    The arrays are reused, because the page faults of fresh ones cost more than the arithmetic.
    """
    tokens = x.shape[0]
    vocab = weight.shape[0]
    count = max(1, tokens // max(_FEWEST_TOKENS, (_CPU_CHUNK if x.is_cpu else _GPU_CHUNK) // vocab))
    step = max(1, min(tokens, settings.loss_chunk or -(-tokens // count)))
    raw = x.new_empty((step, vocab))
    wide = raw if widen(x[:0]).dtype == x.dtype else torch.empty_like(raw, dtype=torch.float32)
    for start in range(0, tokens, step):
        part = slice(start, start + step)
        size = min(step, tokens - start)
        column = targets[part].clamp(min=0).unsqueeze(1)
        present = (targets[part] >= 0).unsqueeze(1)
        logits = wide[:size].copy_(raw[:size].addmm_(x[part], weight.T, beta=0))
        if bias is not None:
            logits.add_(bias)
        slopes = None
        if softcap is not None:
            slopes = logits.mul_(scale / softcap).tanh_().square().neg_().add_(1)
            logits.mul_(softcap)
        elif scale != 1:
            logits.mul_(scale)
        picked = torch.where(present, logits.gather(1, column), 0)
        peak = logits.amax(1, keepdim=True)
        probabilities = torch.softmax(logits, 1, out=logits)
        # The largest probability is exp(peak - lse), and never underflows.
        lse = peak - probabilities.amax(1, keepdim=True).log()
        target_slope = present.to(logits.dtype)
        if slopes is not None:
            probabilities.mul_(slopes)
            target_slope = target_slope * slopes.gather(1, column)
        yield part, picked.squeeze(1), lse.squeeze(1), probabilities, target_slope, raw[:size]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, targets: Tensor, scale: float, softcap: Any, early: bool
    ) -> tuple[Tensor, Tensor]:
        picked = widen(x.new_empty(x.shape[0]))
        lse = torch.empty_like(picked)
        at_target = torch.empty_like(picked)
        target_slopes = torch.empty_like(picked)
        other_rows = torch.empty_like(x) if early else None
        for part, *results, slopes, target_slope, scratch in _chunks(x, weight, bias, targets, scale, softcap):
            picked[part], lse[part] = results
            if other_rows is not None:
                # The target's term stays out of the product: it nearly cancels in a token that is
                # predicted well, and what is left would be lost in a bf16 sum.
                column = targets[part].clamp(min=0).unsqueeze(1)
                at_target[part], target_slopes[part] = slopes.gather(1, column).squeeze(1), target_slope.squeeze(1)
                other_rows[part] = scratch.copy_(slopes.scatter_(1, column, 0)) @ weight
        ctx.scale = scale
        ctx.softcap = softcap
        ctx.save_for_backward(x, weight, bias, targets, other_rows, at_target, target_slopes)
        return picked, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_picked: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, targets, other_rows, at_target, target_slopes = ctx.saved_tensors
        d_picked = d_picked.unsqueeze(1) * ctx.scale
        d_lse = d_lse.unsqueeze(1) * ctx.scale
        columns = targets.clamp(min=0).unsqueeze(1)
        if other_rows is not None:
            own = d_lse * at_target.unsqueeze(1) + d_picked * target_slopes.unsqueeze(1)
            return (d_lse * other_rows + own * weight[columns.squeeze(1)]).to(x.dtype), *[None] * 6
        dx = torch.empty_like(x)
        d_weight = d_lse.new_zeros(weight.shape) if ctx.needs_input_grad[1] else None
        d_bias = d_lse.new_zeros(bias.shape) if ctx.needs_input_grad[2] else None
        with exact(x):
            for part, _, _, slopes, target_slope, scratch in _chunks(x, weight, bias, targets, ctx.scale, ctx.softcap):
                d_logits = slopes.mul_(d_lse[part]).scatter_add_(1, columns[part], d_picked[part] * target_slope)
                if d_bias is not None:
                    d_bias += d_logits.sum(0)
                dx[part] = scratch.copy_(d_logits) @ weight
                if d_weight is not None:
                    _accumulate(d_weight, scratch, x[part])
        d_weight = None if d_weight is None else d_weight.to(weight.dtype)
        return dx, d_weight, None if d_bias is None else d_bias.to(bias.dtype), *[None] * 4


def _accumulate(d_weight: Tensor, d_logits: Tensor, x: Tensor) -> None:
    """d_weight += d_logitsᵀ x, summed in the wider dtype, without a second array of the head's size."""
    if d_weight.dtype == x.dtype:
        d_weight.addmm_(d_logits.T, x)
        return
    step = max(1, (2**20 if x.is_cpu else _GPU_CHUNK) // x.shape[1])
    for start in range(0, d_weight.shape[0], step):
        d_weight[start : start + step].add_(d_logits[:, start : start + step].T @ x)


_apply: Any = _Loss.apply
