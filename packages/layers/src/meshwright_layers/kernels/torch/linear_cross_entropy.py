"""Fused linear cross-entropy: the head and its loss over chunks of tokens, so that the full logits never exist.

With a frozen head, a token's gradient is its expected weight row less its target's row. The forward
pass computes those while it has the probabilities, which saves computing the logits a second time.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.arrays import widen
from meshwright.arrays.torch import exact
from meshwright_layers.kernels import settings

# The logits in a chunk.
_CPU_CHUNK = 2**23
_GPU_CHUNK = 2**27
# The fewest tokens for which a matmul still runs at full rate.
_FEWEST_TOKENS = 128


def linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, *, bias: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """Each token's target logit and log-sum-exp."""
    head_trains = weight.requires_grad or (bias is not None and bias.requires_grad)
    early_grad = torch.is_grad_enabled() and x.requires_grad and not head_trains
    target_logits, lse = _apply(x, weight.to(x.dtype), bias, targets.long(), scale, softcap, early_grad)
    return target_logits, lse


class _Chunk(NamedTuple):
    """What both passes need of a chunk of tokens. The derivatives are in the logits before their soft cap.

    Attributes:
        tokens: Its range of the input's rows.
        target_logits: Each token's logit for its target, or 0 if it has none.
        lse: Each token's log-sum-exp.
        lse_grad: The derivative of that, (tokens, vocab): the probabilities, times the soft cap's derivative.
        target_grad: The derivative of the target's logit, (tokens, 1).
        scratch: An array of (tokens, vocab) in the input's dtype.
    """

    tokens: slice
    target_logits: Tensor
    lse: Tensor
    lse_grad: Tensor
    target_grad: Tensor
    scratch: Tensor


def _chunk_size(x: Tensor, vocab: int) -> int:
    tokens = x.shape[0]
    most_logits = _CPU_CHUNK if x.is_cpu else _GPU_CHUNK
    count = max(1, tokens // max(_FEWEST_TOKENS, most_logits // vocab))
    return max(1, min(tokens, settings.loss_chunk or -(-tokens // count)))


def _chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float, softcap: float | None
) -> Iterator[_Chunk]:
    """All chunks share their large arrays, because the page faults of new ones cost more than the arithmetic."""
    vocab = weight.shape[0]
    step = _chunk_size(x, vocab)
    narrow = x.new_empty((step, vocab))
    wide = narrow if widen(x[:0]).dtype == x.dtype else torch.empty_like(narrow, dtype=torch.float32)
    for start in range(0, x.shape[0], step):
        tokens = slice(start, start + step)
        size = min(step, x.shape[0] - start)
        columns = targets[tokens].clamp(min=0).unsqueeze(1)
        has_target = (targets[tokens] >= 0).unsqueeze(1)
        logits = wide[:size].copy_(narrow[:size].addmm_(x[tokens], weight.T, beta=0))
        if bias is not None:
            logits.add_(bias)
        softcap_grad = None
        if softcap is not None:
            logits.mul_(scale / softcap).tanh_()
            softcap_grad = logits.square().neg_().add_(1)
            logits.mul_(softcap)
        elif scale != 1:
            logits.mul_(scale)
        target_logits = torch.where(has_target, logits.gather(1, columns), 0)
        peak = logits.amax(1, keepdim=True)
        probabilities = torch.softmax(logits, 1, out=logits)
        # The largest probability is exp(peak - lse), and never underflows.
        lse = peak - probabilities.amax(1, keepdim=True).log()
        target_grad = has_target.to(logits.dtype)
        if softcap_grad is not None:
            probabilities.mul_(softcap_grad)
            target_grad = target_grad * softcap_grad.gather(1, columns)
        yield _Chunk(tokens, target_logits.squeeze(1), lse.squeeze(1), probabilities, target_grad, narrow[:size])


class _LinearCrossEntropy(torch.autograd.Function):
    """With `early_grad`, the forward pass computes each token's expected weight row, for the input's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, targets: Tensor, scale: float, softcap: Any, early_grad: bool
    ) -> tuple[Tensor, Tensor]:
        target_logits = widen(x.new_empty(x.shape[0]))
        lse = torch.empty_like(target_logits)
        lse_grad_at_target = torch.empty_like(target_logits)
        target_grad = torch.empty_like(target_logits)
        expected_rows = torch.empty_like(x) if early_grad else None
        for chunk in _chunks(x, weight, bias, targets, scale, softcap):
            target_logits[chunk.tokens] = chunk.target_logits
            lse[chunk.tokens] = chunk.lse
            if expected_rows is not None:
                # The target's term stays out of the matmul: it nearly cancels in a token that is
                # predicted well, and what is left would be lost in a bf16 sum.
                columns = targets[chunk.tokens].clamp(min=0).unsqueeze(1)
                lse_grad_at_target[chunk.tokens] = chunk.lse_grad.gather(1, columns).squeeze(1)
                target_grad[chunk.tokens] = chunk.target_grad.squeeze(1)
                without_target = chunk.lse_grad.scatter_(1, columns, 0)
                expected_rows[chunk.tokens] = chunk.scratch.copy_(without_target) @ weight
        ctx.scale = scale
        ctx.softcap = softcap
        ctx.save_for_backward(x, weight, bias, targets, expected_rows, lse_grad_at_target, target_grad)
        return target_logits, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_target: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, targets, expected_rows, lse_grad_at_target, target_grad = ctx.saved_tensors
        d_target = d_target.unsqueeze(1) * ctx.scale
        d_lse = d_lse.unsqueeze(1) * ctx.scale
        columns = targets.clamp(min=0).unsqueeze(1)
        if expected_rows is not None:
            d_at_target = d_lse * lse_grad_at_target.unsqueeze(1) + d_target * target_grad.unsqueeze(1)
            dx = d_lse * expected_rows + d_at_target * weight[columns.squeeze(1)]
            return dx.to(x.dtype), *[None] * 6
        dx = torch.empty_like(x)
        d_weight = d_lse.new_zeros(weight.shape) if ctx.needs_input_grad[1] else None
        d_bias = d_lse.new_zeros(bias.shape) if ctx.needs_input_grad[2] else None
        with exact(x):
            for chunk in _chunks(x, weight, bias, targets, ctx.scale, ctx.softcap):
                d_logits = chunk.lse_grad.mul_(d_lse[chunk.tokens])
                d_logits.scatter_add_(1, columns[chunk.tokens], d_target[chunk.tokens] * chunk.target_grad)
                if d_bias is not None:
                    d_bias += d_logits.sum(0)
                narrow = chunk.scratch.copy_(d_logits)
                dx[chunk.tokens] = narrow @ weight
                if d_weight is not None:
                    _accumulate(d_weight, narrow, x[chunk.tokens])
        d_weight = None if d_weight is None else d_weight.to(weight.dtype)
        d_bias = None if d_bias is None else d_bias.to(bias.dtype)
        return dx, d_weight, d_bias, *[None] * 4


def _accumulate(d_weight: Tensor, d_logits: Tensor, x: Tensor) -> None:
    """d_weight += d_logitsᵀ x, summed in the wider dtype, without a second array of the head's size."""
    if d_weight.dtype == x.dtype:
        d_weight.addmm_(d_logits.T, x)
        return
    most_elements = 2**20 if x.is_cpu else _GPU_CHUNK
    step = max(1, most_elements // x.shape[1])
    for start in range(0, d_weight.shape[0], step):
        d_weight[start : start + step].add_(d_logits[:, start : start + step].T @ x)


_apply: Any = _LinearCrossEntropy.apply
