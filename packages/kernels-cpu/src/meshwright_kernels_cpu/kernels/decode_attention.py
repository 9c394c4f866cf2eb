"""Attention of a few queries over a dense or paged cache."""

from typing import Any, NamedTuple

from meshwright.arrays import Array
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.custom_vjp.attention import MAX_WINDOW
from meshwright_kernels_cpu.kernels.inputs import in_dtype
from meshwright_kernels_cpu.launching import Output, launch


class _Options(NamedTuple):
    window: int
    scale: float
    softcap: float


def decode_attention(
    q: Array,
    k: Array,
    v: Array,
    lengths: Array,
    pages: Array,
    sinks: Array | None = None,
    *,
    window: int | None,
    softcap: Any,
    scale: float,
) -> Array:
    options = _Options(min(window or 0, MAX_WINDOW), float(scale), float(softcap or 0))
    q_by_head = q.reshape(*q.shape[:2], q.shape[2] * q.shape[3], q.shape[4])
    others = in_dtype(lengths, "int32"), in_dtype(pages, "int32"), in_dtype(sinks, "float32")
    (output,) = _DECODE(options, q_by_head, k, v, *others)
    return output.reshape(*q.shape[:4], v.shape[3])


def _forward(
    options: _Options, q: Array, k: Array, v: Array, lengths: Array, pages: Array, sinks: Array
) -> list[Array]:
    output = Output((*q.shape[:3], v.shape[3]), q.dtype)
    return launch("decode_attention_with_sinks", (q, k, v, lengths, pages, sinks), [output], *options)


_DECODE = CustomVJP("cpu_decode_attention", _Options, _forward)
