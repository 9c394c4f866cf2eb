"""Fused linear cross-entropy: the head and its loss over chunks of tokens, so that the full logits never exist."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshwright.arrays import widen
from meshwright.arrays.jax import device_kind, match_varying_axes, wide_einsum
from meshwright.kernels.targets import UNUSED
from meshwright_layers.kernels import settings

# The logits in a chunk.
_CPU_CHUNK = 2**23
_ACCELERATOR_CHUNK = 2**27
# The fewest tokens for which a matmul still runs at full rate.
_FEWEST_TOKENS = 128


def linear_cross_entropy(
    x: Array, weight: Array, targets: Array, *, bias: Any, scale: float, softcap: float | None
) -> tuple[Array, Array]:
    """Each token's target logit and log-sum-exp."""
    tokens = x.shape[0]
    count = _chunk_count(x, vocab=weight.shape[0])
    size = -(-tokens // count)
    padding = count * size - tokens
    x_chunks = jnp.pad(x, ((0, padding), (0, 0))).reshape(count, size, x.shape[1])
    target_chunks = jnp.pad(targets, (0, padding), constant_values=UNUSED).reshape(count, size)
    target_logits, lse = _loss(x_chunks, weight.astype(x.dtype), bias, target_chunks, scale, softcap)
    return target_logits.reshape(-1)[:tokens], lse.reshape(-1)[:tokens]


def _chunk_count(x: Array, vocab: int) -> int:
    tokens = x.shape[0]
    if settings.loss_chunk:
        return max(1, -(-tokens // settings.loss_chunk))
    most_logits = _CPU_CHUNK if device_kind(x) == "cpu" else _ACCELERATOR_CHUNK
    return max(1, tokens // max(_FEWEST_TOKENS, most_logits // vocab))


def _logits(x: Array, transposed: Array, bias: Any, scale: float, softcap: float | None) -> Array:
    logits = wide_einsum("te,ev->tv", x, transposed)
    if bias is not None:
        logits = logits + bias.astype(logits.dtype)
    logits = logits * scale
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


def _unless_unused(
    chunk_count: int, targets: Array, skip: Callable[..., Any], compute: Callable[..., Any], *operands: Any
) -> Any:
    """`compute` a chunk, or `skip` it if none of its tokens is used. A lone chunk is always computed."""
    if chunk_count == 1:
        return compute(*operands)
    return lax.cond(jnp.all(targets == UNUSED), skip, compute, *operands)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _loss(x: Array, weight: Array, bias: Any, targets: Array, scale: float, softcap: float | None) -> Any:
    transposed = weight.T  # Once, and not by XLA for every chunk.

    def compute(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, chunk_targets = chunk
        logits = _logits(tokens, transposed, bias, scale, softcap)
        target_logits = jnp.take_along_axis(logits, chunk_targets[:, None], axis=1, mode="clip")[:, 0]
        return jnp.where(chunk_targets >= 0, target_logits, 0), jax.nn.logsumexp(logits, axis=1)

    def skip(chunk: tuple[Array, Array]) -> Any:
        zeros = jnp.zeros(targets.shape[1], widen(x).dtype)
        return tuple(match_varying_axes([zeros, zeros], (x, weight, bias, targets)))

    def step(chunk: tuple[Array, Array]) -> Any:
        _, chunk_targets = chunk
        return _unless_unused(len(x), chunk_targets, skip, compute, chunk)

    return lax.map(step, (x, targets))


def _forward(x: Array, weight: Array, bias: Any, targets: Array, scale: float, softcap: float | None) -> Any:
    target_logits, lse = _loss(x, weight, bias, targets, scale, softcap)
    return (target_logits, lse), (x, weight, bias, targets, lse)


def _backward(scale: float, softcap: float | None, saved: Any, grad_outputs: tuple[Array, Array]) -> Any:
    x, weight, bias, targets, lse = saved
    transposed = weight.T

    def compute(sums: tuple[Array, Array], chunk: Any) -> Any:
        d_weight, d_bias = sums
        tokens, chunk_targets, chunk_lse, d_target, d_lse = chunk
        logits = _logits(tokens, transposed, bias, scale, softcap)
        is_target = jnp.arange(weight.shape[0])[None, :] == chunk_targets[:, None]
        d_logits = jnp.exp(logits - chunk_lse[:, None]) * d_lse[:, None] + jnp.where(is_target, d_target[:, None], 0)
        d_logits *= scale if softcap is None else scale * (1 - (logits / softcap) ** 2)
        narrow = d_logits.astype(x.dtype)
        # XLA removes these two sums when the head is frozen.
        d_weight = d_weight + wide_einsum("te,tv->ev", tokens, narrow)
        d_bias = d_bias + d_logits.sum(0)
        return (d_weight, d_bias), wide_einsum("tv,ve->te", narrow, weight).astype(x.dtype)

    def skip(sums: tuple[Array, Array], chunk: Any) -> Any:
        tokens, *_ = chunk
        return sums, jnp.zeros_like(tokens)

    def step(sums: tuple[Array, Array], chunk: Any) -> Any:
        _, chunk_targets, *_ = chunk
        return _unless_unused(len(x), chunk_targets, skip, compute, sums, chunk)

    zeros = jnp.zeros(transposed.shape, lse.dtype), jnp.zeros(weight.shape[0], lse.dtype)
    (d_weight, d_bias), dx = lax.scan(step, zeros, (x, targets, lse, *grad_outputs))
    return dx, d_weight.T.astype(weight.dtype), None if bias is None else d_bias.astype(bias.dtype), None


_loss.defvjp(_forward, _backward)
