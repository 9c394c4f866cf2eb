"""JAX's own splash attention, behind the op's contract."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from meshwright_kernels_tpu import blocks
from meshwright_kernels_tpu.jax.launching import is_interpreted, padded, vmem_budget

_PADDING_SEGMENT = -(2**31)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool,
    window: int | None,
    segment_ids: Array | None,
    kv_segment_ids: Array | None,
    softcap: float | None,
    scale: float,
    **declined: Any,
) -> tuple[Array, None]:
    batch, length, heads, width = q.shape
    if not batch:
        return jnp.zeros((*q.shape[:3], v.shape[3]), q.dtype), None
    padded_length, block_sizes = _block_sizes(length, width, vmem_budget(q))
    mask = _mask(padded_length, causal=causal, window=window)
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=block_sizes,
            attn_logits_soft_cap=softcap,
            interpret=is_interpreted(q),
        )
    sees_a_key = jnp.ones((batch, length), bool)
    if segment_ids is not None and kv_segment_ids is not None:
        reach = (window or length) if causal else None
        sees_a_key = _sees_a_key(segment_ids, kv_segment_ids, reach)
    segments = None
    if segment_ids is not None or padded_length > length:
        # Splash needs whole blocks. Padding is a segment of its own, which no real query sees.
        ids = [jnp.zeros((batch, length), jnp.int32) if x is None else x for x in (segment_ids, kv_segment_ids)]
        padding = (0, 0), (0, padded_length - length)
        ids = [jnp.pad(x.astype(jnp.int32), padding, constant_values=_PADDING_SEGMENT) for x in ids]
        segments = splash.SegmentIds(*ids)
    q = (q.astype(jnp.float32) * scale).astype(q.dtype)
    arrays = [padded(x.swapaxes(1, 2), padded_length, 1) for x in (q, k, v)]
    del q  # The scaled copy.
    output = _with_precision(jax.vmap(kernel), *arrays, segments)
    output = output[:, :, :length].swapaxes(1, 2)
    return jnp.where(sees_a_key[:, :, None, None], output, 0), None


def _block_sizes(length: int, width: int, budget: int) -> tuple[int, splash.BlockSizes]:
    """The padded length, and blocks that divide it."""

    def bytes_needed(queries: int, keys: int) -> int:
        return 32 * queries * keys + 32 * width * (queries + keys)

    forward = blocks.choose("attention_forward", budget, bytes_needed)
    backward = blocks.choose("attention_backward", budget, bytes_needed)
    smallest = min(*forward.values(), *backward.values())
    padded_length = blocks.rounded_up(length, blocks.fit_block(length, smallest))

    def largest_divisor(limit: int) -> int:
        return max(size for size in range(blocks.LANES, limit + 1, blocks.LANES) if padded_length % size == 0)

    queries, keys = map(largest_divisor, forward.values())
    back_queries, back_keys = map(largest_divisor, backward.values())
    sizes = splash.BlockSizes(queries, keys, keys, back_queries, back_keys, back_keys, back_queries, back_keys)
    return padded_length, sizes


def _mask(length: int, *, causal: bool, window: int | None) -> Any:
    shape = length, length
    if not causal:
        return splash.FullMask(shape)
    if window:
        return splash.LocalMask(shape, (min(window, length) - 1, 0), 0)
    return splash.CausalMask(shape)


def _sees_a_key(q_ids: Array, k_ids: Array, reach: int | None) -> Array:
    """Which queries see some key. Splash gives the others a mean of the values. XLA does not store the pairs."""
    if q_ids is k_ids:
        return jnp.ones(q_ids.shape, bool)
    distance = jnp.arange(q_ids.shape[1])[:, None] - jnp.arange(k_ids.shape[1])
    near = True if reach is None else (distance >= 0) & (distance < reach)
    return ((q_ids[:, :, None] == k_ids[:, None]) & near).any(2)


def _precision(x: Array) -> Any:
    """Splash's matmuls take JAX's default precision, which must suit their dtype in both passes."""
    return jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default")


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_precision(kernel: Any, *arrays: Any) -> Array:
    with _precision(arrays[0]):
        output: Array = kernel(*arrays)
    return output


def _forward(kernel: Any, *arrays: Any) -> Any:
    with _precision(arrays[0]):
        return jax.vjp(lambda *inputs: kernel(*inputs, arrays[3]), *arrays[:3])


def _backward(kernel: Any, pull_back: Any, grad_output: Array) -> Any:
    with _precision(grad_output):
        return *pull_back(grad_output), None


_with_precision.defvjp(_forward, _backward)
