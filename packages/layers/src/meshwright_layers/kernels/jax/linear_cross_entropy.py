"""The head and its loss, over chunks of tokens, so that the full logits never exist."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from meshwright.arrays import widen
from meshwright.arrays.jax import contract, device_kind, varying_alike
from meshwright.kernels.targets import UNUSED
from meshwright_layers.kernels import settings

# Logits in a chunk, and the fewest tokens for which a product still runs at full rate.
_CPU_CHUNK = 2**23
_ACCELERATOR_CHUNK = 2**27
_FEWEST_TOKENS = 128


def linear_cross_entropy(
    x: Array, weight: Array, targets: Array, *, bias: Any, scale: float, softcap: float | None
) -> tuple[Array, Array]:
    tokens = x.shape[0]
    most = _CPU_CHUNK if device_kind(x) == "cpu" else _ACCELERATOR_CHUNK
    count = max(1, tokens // max(_FEWEST_TOKENS, most // weight.shape[0]))
    count = max(1, -(-tokens // settings.loss_chunk)) if settings.loss_chunk else count
    step = -(-tokens // count)
    chunks = jnp.pad(x, ((0, count * step - tokens), (0, 0))).reshape(count, step, x.shape[1])
    columns = jnp.pad(targets, (0, count * step - tokens), constant_values=UNUSED).reshape(count, step)
    picked, lse = _loss(chunks, weight.astype(x.dtype), bias, columns, scale, softcap)
    return picked.reshape(-1)[:tokens], lse.reshape(-1)[:tokens]


def _logits(x: Array, transposed: Array, bias: Any, scale: float, softcap: float | None) -> Array:
    logits = contract("te,ev->tv", x, transposed)
    logits = (logits if bias is None else logits + bias.astype(logits.dtype)) * scale
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _loss(x: Array, weight: Array, bias: Any, targets: Array, scale: float, softcap: float | None) -> Any:
    transposed = weight.T  # Once, and not by XLA for every chunk.

    def chunk(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, columns = inputs
        logits = _logits(tokens, transposed, bias, scale, softcap)
        picked = jnp.take_along_axis(logits, columns[:, None], axis=1, mode="clip")[:, 0]
        return jnp.where(columns >= 0, picked, 0), jax.nn.logsumexp(logits, axis=1)

    def idle(inputs: tuple[Array, Array]) -> Any:
        return tuple(varying_alike([jnp.zeros(targets.shape[1], widen(x).dtype)] * 2, (x, weight, bias, targets)))

    return lax.map(lambda inputs: _unless_unused(len(x), inputs[1], idle, chunk, inputs), (x, targets))


def _unless_unused(chunks: int, columns: Array, idle: Any, work: Any, *operands: Any) -> Any:
    return work(*operands) if chunks == 1 else lax.cond(jnp.all(columns == UNUSED), idle, work, *operands)


def _forward(x: Array, weight: Array, bias: Any, targets: Array, scale: float, softcap: float | None) -> Any:
    picked, lse = _loss(x, weight, bias, targets, scale, softcap)
    return (picked, lse), (x, weight, bias, targets, lse)


def _backward(scale: float, softcap: float | None, saved: Any, cotangents: tuple[Array, Array]) -> Any:
    x, weight, bias, targets, lse = saved
    transposed = weight.T

    def chunk(sums: tuple[Array, Array], inputs: Any) -> Any:
        tokens, columns, chunk_lse, d_picked, d_lse = inputs
        logits = _logits(tokens, transposed, bias, scale, softcap)
        is_target = jnp.arange(weight.shape[0])[None, :] == columns[:, None]
        d_logits = jnp.exp(logits - chunk_lse[:, None]) * d_lse[:, None] + jnp.where(is_target, d_picked[:, None], 0)
        d_logits *= scale if softcap is None else scale * (1 - (logits / softcap) ** 2)
        narrow = d_logits.astype(x.dtype)
        # XLA removes these two sums when the head is frozen.
        sums = sums[0] + contract("te,tv->ev", tokens, narrow), sums[1] + d_logits.sum(0)
        return sums, contract("tv,ve->te", narrow, weight).astype(x.dtype)

    zeros = jnp.zeros(transposed.shape, lse.dtype), jnp.zeros(weight.shape[0], lse.dtype)

    def step(sums: Any, inputs: Any) -> Any:
        return _unless_unused(
            len(x), inputs[1], lambda sums, inputs: (sums, jnp.zeros_like(inputs[0])), chunk, sums, inputs
        )

    (d_weight, d_bias), dx = lax.scan(step, zeros, (x, targets, lse, *cotangents))
    return dx, d_weight.T.astype(weight.dtype), None if bias is None else d_bias.astype(bias.dtype), None


_loss.defvjp(_forward, _backward)
