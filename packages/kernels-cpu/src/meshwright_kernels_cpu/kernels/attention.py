"""Flash attention, over whole sequences."""

from typing import Any

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.custom_vjp.attention import AttentionOptions, attention_options, stack_ids
from meshwright.kernels.masks import DRAW_RANGE, query_states
from meshwright_kernels_cpu.kernels.inputs import in_dtype
from meshwright_kernels_cpu.launching import Output, launch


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
    q_offset: Any,
    dropout: float,
    seed: Any,
    return_lse: bool,
    softmax_dtype: str | None = None,
    branch_ids: Array | None = None,
    kv_branch_ids: Array | None = None,
    positions: Array | None = None,
    kv_positions: Array | None = None,
) -> tuple[Array, Array]:
    xp = namespace(q)
    options, offset = attention_options(causal, window, q_offset, scale, softcap, dropout)
    dropout_states = None
    if dropout:
        sequences, queries, heads = (xp.arange(size, device=xp.device_of(q)) for size in q.shape[:3])
        dropout_states = query_states(seed, sequences, heads, queries + q_offset)
    query_ids = in_dtype(stack_ids(segment_ids, branch_ids, positions, axis=2), "int32")
    key_ids = in_dtype(stack_ids(kv_segment_ids, kv_branch_ids, kv_positions, axis=2), "int32")
    results = _ATTENTION(options, q, k, v, in_dtype(bias, "float32"), mask, query_ids, key_ids, dropout_states, offset)
    return results[0], results[1]


def _forward(options: AttentionOptions, q: Array, k: Array, v: Array, *extras: Array) -> list[Array]:
    batch, length, heads, _ = q.shape
    float32 = namespace(q).float32
    output = Output((batch, length, heads, v.shape[3]), q.dtype)
    lse = Output((batch, length, heads), float32)
    softmax_statistics = Output((batch, heads, length, 2), float32)
    query_ids = extras[2]
    kernel = "attention" if query_ids is None or query_ids.ndim == 2 else "attention_with_branches"
    return launch(kernel, (q, k, v, *extras), [output, lse, softmax_statistics], *_numbers(options))


def _backward(
    options: AttentionOptions, wanted: tuple[bool, ...], grad_output: Array, d_lse: Array, *saved: Array
) -> list[Array]:
    q, k, v, bias = saved[:4]
    xp = namespace(grad_output)
    trains_bias = wanted[3]
    bias_output = None
    if trains_bias:
        # For a bias that all queries share, the kernel sums over each 16 of them.
        rows = q.shape[1] if bias.shape[2] > 1 else -(-q.shape[1] // 16)
        bias_output = Output((q.shape[0], q.shape[2], rows, k.shape[1]), xp.float32)
    outputs = [*(Output(x.shape, x.dtype) for x in (q, k, v)), bias_output]
    dq, dk, dv, d_bias = launch("attention_backward", (*saved, grad_output, d_lse), outputs, *_numbers(options))
    if trains_bias:
        broadcast_axes = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)
        if broadcast_axes:
            d_bias = xp.sum(d_bias, axis=broadcast_axes, keepdims=True)
    return [dq, dk, dv, d_bias]


def _numbers(options: AttentionOptions) -> tuple[float, ...]:
    dropout_threshold = round(options.dropout * DRAW_RANGE)
    return (*options, dropout_threshold)


def _save_for_backward(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    output, _, softmax_statistics = results
    return (*arrays, output, softmax_statistics)


_ATTENTION = CustomVJP("cpu_attention", AttentionOptions, _forward, _backward, _save_for_backward, num_outputs=2)
