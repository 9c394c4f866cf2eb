"""Flash attention, over whole rows."""

from typing import Any

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.custom_vjp.attention import AttentionOptions, attention_options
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
) -> tuple[Array, Array]:
    xp = namespace(q)
    options, offset = attention_options(causal, window, q_offset, scale, softcap, dropout)
    states = None
    if dropout:
        rows, queries, heads = (xp.arange(size, device=xp.device_of(q)) for size in q.shape[:3])
        states = query_states(seed, rows, heads, queries + q_offset)
    segments = in_dtype(segment_ids, "int32"), in_dtype(kv_segment_ids, "int32")
    results = _ATTENTION(options, q, k, v, in_dtype(bias, "float32"), mask, *segments, states, offset)
    return results[0], results[1]


def _forward(options: AttentionOptions, q: Array, k: Array, v: Array, *others: Array) -> list[Array]:
    batch, length, heads, _ = q.shape
    wide = namespace(q).float32
    outputs = [Output((batch, length, heads, v.shape[3]), q.dtype), Output((batch, length, heads), wide)]
    outputs.append(Output((batch, heads, length, 2), wide))
    return launch("attention", (q, k, v, *others), outputs, *options, round(options.dropout * DRAW_RANGE))


def _backward(options: AttentionOptions, wanted: tuple[bool, ...], dy: Array, d_lse: Array, *kept: Array) -> Any:
    q, k, _, bias = kept[:4]
    xp = namespace(dy)
    outputs: list[Output | None] = [*(Output(x.shape, x.dtype) for x in kept[:3]), None]
    if wanted[3]:
        rows = q.shape[1] if bias.shape[2] > 1 else -(-q.shape[1] // 16)
        outputs[3] = Output((q.shape[0], q.shape[2], rows, k.shape[1]), xp.float32)
    *found, d_bias = launch(
        "attention_backward", (*kept, dy, d_lse), outputs, *options, round(options.dropout * DRAW_RANGE)
    )
    if wanted[3] and (axes := tuple(axis for axis, size in enumerate(bias.shape) if size == 1)):
        d_bias = xp.sum(d_bias, axis=axes, keepdims=True)
    return [*found, d_bias]


def _keep(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return (*arrays, results[0], results[2])


_ATTENTION = CustomVJP("cpu_attention", AttentionOptions, _forward, _backward, _keep, num_outputs=2)
