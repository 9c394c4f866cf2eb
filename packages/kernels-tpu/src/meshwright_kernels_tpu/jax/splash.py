"""JAX's own splash attention, behind the op's contract."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from meshwright_kernels_tpu import blocks
from meshwright_kernels_tpu.jax.launching import is_interpreted, padded, vmem_room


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
    room = vmem_room(q)
    if not batch:
        return jnp.zeros((*q.shape[:3], v.shape[3]), q.dtype), None
    forward, backward = (
        blocks.choose(name, room, lambda queries, keys: 32 * queries * keys + 32 * width * (queries + keys))
        for name in ("attention_forward", "attention_backward")
    )
    # Splash needs whole blocks. Padding is a segment of its own, which no real query sees.
    whole = blocks.rounded_up(length, blocks.fitted(length, min(*forward.values(), *backward.values())))
    (queries, keys), (back_queries, back_keys) = (
        [
            max(size for size in range(blocks.LANES, most + 1, blocks.LANES) if whole % size == 0)
            for most in sizes.values()
        ]
        for sizes in (forward, backward)
    )
    sizes = splash.BlockSizes(queries, keys, keys, back_queries, back_keys, back_keys, back_queries, back_keys)
    shape = whole, whole
    rule = splash.LocalMask(shape, (min(window, whole) - 1, 0), 0) if window else splash.CausalMask(shape)
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([rule if causal else splash.FullMask(shape)] * heads),
            block_sizes=sizes,
            attn_logits_soft_cap=softcap,
            interpret=is_interpreted(q),
        )
    segments = None
    sees = jnp.ones((batch, length), bool)
    if segment_ids is not None and kv_segment_ids is not None:
        sees = _sees_a_key(segment_ids, kv_segment_ids, window or length if causal else None)
    if segment_ids is not None or whole > length:
        ids = [jnp.zeros((batch, length), jnp.int32) if x is None else x for x in (segment_ids, kv_segment_ids)]
        filler = -(2**31)
        segments = splash.SegmentIds(
            *(jnp.pad(x.astype(jnp.int32), ((0, 0), (0, whole - length)), constant_values=filler) for x in ids)
        )
    arrays = [padded(x.swapaxes(1, 2), whole, 1) for x in ((q.astype(jnp.float32) * scale).astype(q.dtype), k, v)]
    output = _in_full(jax.vmap(kernel), *arrays, segments)[:, :, :length].swapaxes(1, 2)
    return jnp.where(sees[:, :, None, None], output, 0), None


def _sees_a_key(q_ids: Array, k_ids: Array, reach: int | None) -> Array:
    """Splash gives the other queries a mean of the values. XLA reduces the pairs without storing them."""
    if q_ids is k_ids:
        return jnp.ones(q_ids.shape, bool)
    behind = jnp.arange(q_ids.shape[1])[:, None] - jnp.arange(k_ids.shape[1])
    near = True if reach is None else (behind >= 0) & (behind < reach)
    return ((q_ids[:, :, None] == k_ids[:, None]) & near).any(2)


def _precision(x: Array) -> Any:
    """Splash's products take JAX's default precision, which must suit their dtype in both passes."""
    return jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default")


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_full(kernel: Any, *arrays: Any) -> Array:
    with _precision(arrays[0]):
        output: Array = kernel(*arrays)
    return output


def _forward(kernel: Any, *arrays: Any) -> Any:
    with _precision(arrays[0]):
        return jax.vjp(lambda *inputs: kernel(*inputs, arrays[3]), *arrays[:3])


def _backward(kernel: Any, pull_back: Any, dy: Array) -> Any:
    with _precision(dy):
        return *pull_back(dy), None


_in_full.defvjp(_forward, _backward)
