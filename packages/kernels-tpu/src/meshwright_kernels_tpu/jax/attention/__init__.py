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
from meshwright_kernels_tpu.jax.attention.pairs import LOG2E, MaskInputs, ScoreRules
from meshwright_kernels_tpu.jax.launching import generation, vmem_budget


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
    branch_ids: Array | None = None,
    kv_branch_ids: Array | None = None,
    positions: Array | None = None,
    kv_positions: Array | None = None,
) -> tuple[Array, Array]:
    batch, length, heads, _ = q.shape
    if not batch:
        return jnp.zeros((*q.shape[:3], v.shape[3]), q.dtype), jnp.zeros(q.shape[:3], jnp.float32)
    if scale <= 0:
        q = -q if scale else 0 * q
        scale = -scale or 1.0
    if generation(q) == 4 and bias is None and softcap is None:
        # Its vector unit is what attention waits for. Rounding q once more spares it a multiplication for every pair.
        q = (q.astype(jnp.float32) * (scale * LOG2E)).astype(q.dtype)
        scale = 1 / LOG2E
    if bias is not None:
        bias = bias.astype(bias.dtype if bias.dtype == jnp.bfloat16 else jnp.float32).mT
    offset = jnp.asarray(q_offset, jnp.int32).reshape(1)
    dropout_states = None
    if dropout:
        dropout_states = query_states(seed, jnp.arange(batch), jnp.arange(heads), offset + jnp.arange(length))
    segments = _as_int32(segment_ids, kv_segment_ids)
    branches = _as_int32(branch_ids, kv_branch_ids, positions, kv_positions)
    mask_inputs = MaskInputs(
        offset, segments[0], segments[1], None if mask is None else mask.mT, dropout_states, *branches
    )
    arrays = [q.transpose(0, 2, 3, 1), k.swapaxes(1, 2), v.swapaxes(1, 2), bias]
    rules = ScoreRules(causal, window and min(window, 2**30), softcap, scale, dropout)
    output, lse = _attend(rules, tuple(match_varying_axes(arrays, [*arrays, *mask_inputs])), mask_inputs)
    return output.transpose(0, 3, 1, 2), lse[:, :, 0].mT


def _as_int32(*arrays: Array | None) -> list[Array | None]:
    return [None if x is None else x.astype(jnp.int32) for x in arrays]


def _block_sizes(kernel: str, rules: ScoreRules, arrays: Any, mask_inputs: MaskInputs, budget: int) -> tuple[int, int]:
    q, k, v, bias = arrays
    width = sum(blocks.rounded_up(x.shape[3], blocks.LANES) for x in (k, v))
    # The 32-bit words for each query-key pair that the compiler holds of a block between its steps.
    words: int = (3 if kernel == "attention_forward" else 4) * q.dtype.itemsize // 2
    if rules.softcap is not None:
        words += 1
    if rules.dropout:
        words += 2
    if bias is not None:
        words += 4
    if mask_inputs.mask is not None:
        words += 1
    # The keys' branches and positions each fill every lane, in two buffers.
    id_bytes = 8 * blocks.LANES * sum(ids is not None for ids in (mask_inputs.k_branches, mask_inputs.k_positions))
    if mask_inputs.k_branches is not None:
        words += 1

    def bytes_needed(queries: int, keys: int) -> int:
        return 4 * words * queries * keys + 16 * width * (queries + keys) + id_bytes * keys

    sizes = blocks.choose(kernel, budget, bytes_needed)
    return blocks.fit_block(q.shape[3], sizes["queries"]), blocks.fit_block(k.shape[2], sizes["keys"])


def _run(rules: ScoreRules, arrays: Any, mask_inputs: MaskInputs) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    sizes = _block_sizes("attention_forward", rules, arrays, mask_inputs, vmem_budget(arrays[0]))
    output, row_max, row_sum = (checkpoint_name(y, "attention") for y in forward(rules, arrays, mask_inputs, *sizes))
    lse = row_max * rules.unit(biased=arrays[3] is not None) + jnp.log(row_sum)
    return (output, lse), (row_max, row_sum)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(rules: ScoreRules, arrays: Any, mask_inputs: MaskInputs) -> tuple[Array, Array]:
    return _run(rules, arrays, mask_inputs)[0]


def _forward(rules: ScoreRules, primals: Any, mask_inputs: Any) -> Any:
    arrays, mask_inputs = jax.tree.map(lambda x: x.value, (primals, mask_inputs))
    results, statistics = _run(rules, arrays, mask_inputs)
    # Only the tree's structure can tell the backward pass whether the bias trains.
    trains_bias = () if primals[3] is not None and primals[3].perturbed else None
    return results, (arrays, mask_inputs, results[0], *statistics, trains_bias)


def _backward(rules: ScoreRules, residuals: Any, cotangents: Any) -> Any:
    arrays, mask_inputs, output, row_max, row_sum, trains_bias = residuals
    grad_output, d_lse = (jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in cotangents)
    bias = arrays[3]
    # Half of the VMEM is for the blocks, and half for the gradients of a span of keys.
    budget = vmem_budget(arrays[0]) // 2
    is_empty = row_sum == 0
    delta = jnp.sum(grad_output.astype(jnp.float32) * output, 2, keepdims=True) - d_lse
    # Beside a bias as large as the dtype's lowest value, the logarithm of the sum would be rounded away.
    shift = row_max + jnp.log(row_sum) / rules.unit(biased=False) if bias is None else row_max
    statistics = jnp.concatenate([shift, delta, 1 / row_sum], 2)
    per_query = {"grad_output": grad_output, "statistics": jnp.where(is_empty, 0, statistics)}
    sizes = _block_sizes("attention_backward", rules, arrays, mask_inputs, budget)
    *gradients, d_bias = backward(
        rules, arrays, mask_inputs, per_query, *sizes, budget=budget, trains_bias=trains_bias is not None
    )
    if d_bias is not None:
        broadcast_axes = [axis for axis, size in enumerate(bias.shape) if size == 1]
        d_bias = d_bias.sum(broadcast_axes, keepdims=True).astype(bias.dtype)
    return (*(x.astype(output.dtype) for x in gradients), d_bias), None


_attend.defvjp(_forward, _backward, symbolic_zeros=True)
