"""Decode attention: the last few tokens of each sequence attend to its KV cache."""

import math
from collections.abc import Iterator

import numpy as np

from meshwright.arrays import Array, dtype_name, namespace, widen
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import LENGTH, Normal, checked_on, in_use
from meshwright.kernels.sinks import with_sinks
from meshwright.ops import _attention
from meshwright.quantized import QuantizedArray, in_format_of

_CACHE = ("batch", "kv_length", "kv_heads", "head_dim")
_QUERIES = ("batch", "length", "heads", "head_dim")
OP = Op(
    "decode_attention",
    {
        "q": _QUERIES,
        "k": _CACHE,
        "v": _CACHE,
        "lengths": ("batch",),
        "pages": ("batch", "pages"),
        "sinks": ("heads",),
        "output": _QUERIES,
    },
)


def decode_attention(
    q: Array,
    k: Array | QuantizedArray,
    v: Array | QuantizedArray,
    lengths: Array,
    *,
    pages: Array | None = None,
    window: int | None = None,
    sinks: Array | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    implementation: str | None = None,
) -> Array:
    """Decode attention: causal `attention` over each sequence's KV cache. It has no gradient.

    Args:
        q: (batch, queries, heads, head_dim). They are each sequence's last tokens, and are in the cache already.
        k: (batch, capacity, kv_heads, head_dim), dense or from `quantize`. With `pages`, (pages, page size, ...).
        v: Like `k`, but its head_dim may differ.
        lengths: (batch,) integers: how many entries of each sequence's cache count, whatever the others hold.
        pages: The page table of a paged cache, (batch, pages of a sequence): which page holds each part.
        window: A sliding window: a query sees itself and the `window - 1` keys before it.
        sinks: Attention sinks, (heads,): a logit that joins each softmax as it is, and has no value.
        softcap: Scores become `softcap * tanh(scores / softcap)`.
        scale: 1 / sqrt(head_dim) by default.
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> v = np.float32([2, 4, np.nan]).reshape(1, 3, 1, 1)
    >>> decode_attention(np.zeros((1, 1, 1, 1), np.float32), v, v, np.array([2])).item()
    3.0
    """
    k_format, v_format = [x.quantizer if isinstance(x, QuantizedArray) else None for x in (k, v)]
    OP.check_arrays(q, *(x.codes if isinstance(x, QuantizedArray) else x for x in (k, v)), lengths, pages, sinks)
    if k_format != v_format or not (k_format or q.dtype == k.dtype == v.dtype):  # type: ignore[union-attr]
        raise OP.error("k and v must both have the dtype of q, or both be quantized in one format.")
    shapes = (tuple(q.shape), tuple(k.shape), tuple(v.shape))
    q_shape, k_shape, v_shape = shapes
    if not all(len(shape) == 4 and 0 not in shape[1:] for shape in shapes) or k_shape[:3] != v_shape[:3]:
        raise OP.error(f"q, k and v must have four axes, and k and v agree in the first three, not {shapes}.")
    if q_shape[3] != k_shape[3] or q_shape[2] % k_shape[2] or (pages is None and q_shape[0] != k_shape[0]):
        raise OP.error(f"q and k must agree in batch and head_dim, and k's heads divide q's, not {shapes[:2]}.")
    for name, x, axes in (("lengths", lengths, 1), ("pages", pages, 2)):
        if x is not None and (x.ndim != axes or x.shape[0] != q_shape[0] or not dtype_name(x).startswith("int")):
            raise OP.error(
                f"{name} must be integers with {axes} axes, the batch first, not {x.dtype} {tuple(x.shape)}."
            )
    if (window is not None and window < 1) or (softcap is not None and softcap <= 0):
        raise OP.error(f"window and softcap must be positive or None, not {window} and {softcap}.")
    features = {"paged": pages is not None, "window": window is not None, "softcap": softcap is not None}
    batch, queries, heads, width = q_shape
    kv_heads, v_width = v_shape[2:]
    OP.check_floats("sinks", sinks, (heads,))
    features["wider_values"] = v_width > width
    features["sinks"] = sinks is not None
    if k_format:
        features[k_format.name] = True
    if scale is None:
        scale = 1 / math.sqrt(width)
    q = q.reshape(batch, queries, kv_heads, heads // kv_heads, width)
    arrays = [q, k, v, lengths, pages]
    if sinks is not None:  # Kernels get them only when they are in use.
        arrays.append(widen(sinks).reshape(kv_heads, heads // kv_heads))
    output = OP.run(implementation, features, *arrays, window=window, softcap=softcap, scale=scale)
    return output.reshape(batch, queries, heads, v_width)


def reference(
    q: Array,
    k: Array | QuantizedArray,
    v: Array | QuantizedArray,
    lengths: Array,
    pages: Array | None,
    sinks: Array | None = None,
    *,
    window: int | None,
    softcap: float | None,
    scale: float,
) -> Array:
    """`q` and the result are (batch, queries, kv_heads, query heads per key head, head_dim).

    `sinks` has the two axes of those heads, and is in f32 or wider.
    """
    xp = namespace(q)
    batch, queries, kv_heads, group, width = q.shape
    caches = [x.dequantize(q.dtype) if isinstance(x, QuantizedArray) else x for x in (k, v)]
    if pages is not None:
        capacity = pages.shape[1] * k.shape[1]
        pages = xp.clip(pages, 0, k.shape[0] - 1)
        caches = [xp.reshape(x[pages], (batch, capacity, *x.shape[2:])) for x in caches]
    keys = xp.arange(caches[0].shape[1], device=xp.device_of(q))
    ends = xp.clip(lengths, 0, keys.shape[0])[:, None]
    q_positions = ends - queries + xp.arange(queries, device=xp.device_of(q))
    distances = q_positions[:, None, :, None] - keys
    output, lse = _attention.reference(
        xp.reshape(q, (batch, queries, kv_heads * group, width)),
        *(xp.where((keys < ends)[..., None, None], x, xp.zeros_like(x)) for x in caches),
        bias=None,
        window=None,
        segment_ids=None,
        kv_segment_ids=None,
        mask=(distances >= 0) & (distances < min(window or 2**30, 2**30)),
        causal=False,
        softcap=softcap,
        scale=scale,
        q_offset=0,
        dropout=0.0,
        seed=0,
        return_lse=True,
    )
    if sinks is not None:
        output, _ = with_sinks(output, lse, xp.reshape(sinks, (-1,)))
    return xp.stop_gradient(xp.reshape(output, (*q.shape[:4], v.shape[3])))


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    inputs = {"q": normal(2, 1, 2, call.width)}
    arguments = in_use(call, window=70, softcap=3.0) | {"lengths": np.array([131, 5], np.int32)}
    if "sinks" in call.features:
        arguments["sinks"] = 2 + normal(2)
    if "paged" in call.features:
        arguments["pages"] = np.array([[1], [0]], np.int32)
    for name in ("k", "v"):
        cache = in_format_of(call, normal(2, LENGTH, 1, call.width))
        if isinstance(cache, QuantizedArray):
            arguments[name] = cache
        else:
            inputs[name] = cache
    yield Sample(decode_attention, inputs, arguments)
