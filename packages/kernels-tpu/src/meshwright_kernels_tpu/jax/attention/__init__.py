"""Flash attention. Inside, q and the output are (batch, heads, head_dim, length), and k and v have the two swapped."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from meshwright.arrays.jax import match_varying_axes
from meshwright.kernels.masks import query_states
from meshwright_kernels_tpu import blocks
from meshwright_kernels_tpu.jax.attention.backward import backward
from meshwright_kernels_tpu.jax.attention.forward import forward
from meshwright_kernels_tpu.jax.attention.pairs import LOG2E, Marks, Rules
from meshwright_kernels_tpu.jax.launching import generation, vmem_room


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool,
    window: int | None,
    segment_ids: Array | None,
    kv_segment_ids: Array | None,
    mask: Array | None,
    bias: Array | None,
    softcap: float | None,
    scale: float,
    q_offset: int | Array,
    dropout: float,
    seed: int | Array,
    return_lse: bool,
    softmax_dtype: str | None = None,
) -> tuple[Array, Array]:
    batch, length, heads, _ = q.shape
    if not batch:
        return jnp.zeros((*q.shape[:3], v.shape[3]), q.dtype), jnp.zeros(q.shape[:3], jnp.float32)
    if scale <= 0:
        q = -q if scale else 0 * q
        scale = -scale or 1.0
    if generation(q) == 4 and bias is None and softcap is None:
        # Its vector unit is what attention waits for. Rounding q once more spares it a product for every pair.
        q = (q.astype(jnp.float32) * (scale * LOG2E)).astype(q.dtype)
        scale = 1 / LOG2E
    if bias is not None:
        bias = bias.astype(bias.dtype if bias.dtype == jnp.bfloat16 else jnp.float32).mT
    offset = jnp.asarray(q_offset, jnp.int32).reshape(1)
    states = None
    if dropout:
        states = query_states(seed, jnp.arange(batch), jnp.arange(heads), offset + jnp.arange(length))
    segments = [None if ids is None else ids.astype(jnp.int32) for ids in (segment_ids, kv_segment_ids)]
    marks = Marks(offset, segments[0], segments[1], None if mask is None else mask.mT, states)
    arrays = [q.transpose(0, 2, 3, 1), k.swapaxes(1, 2), v.swapaxes(1, 2), bias]
    rules = Rules(causal, window and min(window, 2**30), softcap, scale, dropout)
    output, lse = _attend(rules, tuple(match_varying_axes(arrays, [*arrays, *marks])), marks)
    return output.transpose(0, 3, 1, 2), lse[:, :, 0].mT


def _blocks(kernel: str, rules: Rules, arrays: Any, marks: Marks, room: int) -> tuple[int, int]:
    q, k, v, bias = arrays
    width = sum(blocks.rounded_up(x.shape[3], blocks.LANES) for x in (k, v))
    # A pair's bytes, for what the compiler holds of a block between its steps.
    extras = (rules.softcap is not None) + 2 * bool(rules.dropout) + 4 * (bias is not None) + (marks.mask is not None)
    pair = 4 * ((3 if kernel == "attention_forward" else 4) * q.dtype.itemsize // 2 + extras)
    sizes = blocks.choose(kernel, room, lambda queries, keys: pair * queries * keys + 16 * width * (queries + keys))
    return blocks.fitted(q.shape[3], sizes["queries"]), blocks.fitted(k.shape[2], sizes["keys"])


def _run(rules: Rules, arrays: Any, marks: Marks) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    sizes = _blocks("attention_forward", rules, arrays, marks, vmem_room(arrays[0]))
    output, peak, total = (checkpoint_name(y, "attention") for y in forward(rules, arrays, marks, *sizes))
    return (output, peak * rules.unit(biased=arrays[3] is not None) + jnp.log(total)), (peak, total)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(rules: Rules, arrays: Any, marks: Marks) -> tuple[Array, Array]:
    return _run(rules, arrays, marks)[0]


def _forward(rules: Rules, primals: Any, marks: Any) -> Any:
    arrays, marks = jax.tree.map(lambda x: x.value, (primals, marks))
    results, statistics = _run(rules, arrays, marks)
    # Only the tree's structure can tell the backward pass whether the bias trains.
    trains_bias = () if primals[3] is not None and primals[3].perturbed else None
    return results, (arrays, marks, results[0], *statistics, trains_bias)


def _backward(rules: Rules, kept: Any, cotangents: Any) -> Any:
    arrays, marks, output, peak, total, trains_bias = kept
    dy, dlse = (jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in cotangents)
    bias = arrays[3]
    room = vmem_room(arrays[0])
    is_empty = total == 0
    mean = jnp.sum(dy.astype(jnp.float32) * output, 2, keepdims=True) - dlse
    # Beside a bias as large as the dtype's lowest value, the logarithm of the sum would be rounded away.
    shift = peak + jnp.log(total) / rules.unit(biased=False) if bias is None else peak
    incoming = {"dy": dy, "statistics": jnp.where(is_empty, 0, jnp.concatenate([shift, mean, 1 / total], 2))}
    sizes = _blocks("attention_backward", rules, arrays, marks, room // 2)
    *gradients, ds = backward(rules, arrays, marks, incoming, *sizes, room=room // 2, for_bias=trains_bias is not None)
    if ds is not None:
        ds = ds.sum([axis for axis, size in enumerate(bias.shape) if size == 1], keepdims=True).astype(bias.dtype)
    return (*(x.astype(output.dtype) for x in gradients), ds), None


_attend.defvjp(_forward, _backward, symbolic_zeros=True)
