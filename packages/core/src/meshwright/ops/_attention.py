"""Scaled dot-product attention."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshwright.arrays import Array, dtype_name, float_name, is_floating, namespace, widen
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import LENGTH, Normal, checked_on, in_use, timed_on
from meshwright.kernels.masks import attention_keep_mask, visible
from meshwright.kernels.sinks import with_sinks
from meshwright.runtime.run import shard_op

OP = Op(
    "attention",
    {
        "q": ("batch", "length", "heads", "head_dim"),
        "k": ("batch", "kv_length", "kv_heads", "head_dim"),
        "v": ("batch", "kv_length", "kv_heads", "head_dim"),
        "segment_ids": ("batch", "length"),
        "kv_segment_ids": ("batch", "kv_length"),
        "branch_ids": ("batch", "length"),
        "kv_branch_ids": ("batch", "kv_length"),
        "positions": ("batch", "length"),
        "kv_positions": ("batch", "kv_length"),
        "mask": ("batch", "heads", "length", "kv_length"),
        "bias": ("batch", "heads", "length", "kv_length"),
        "sinks": ("heads",),
        "output": ("batch", "length", "heads", "head_dim"),
        "lse": ("batch", "length", "heads"),
    },
    crosses_shards=True,
)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: int | None = None,
    segment_ids: Array | None = None,
    kv_segment_ids: Array | None = None,
    branch_ids: Array | None = None,
    kv_branch_ids: Array | None = None,
    positions: Array | None = None,
    kv_positions: Array | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    sinks: Array | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    q_offset: int | Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_lse: bool = False,
    softmax_dtype: str | None = None,
    implementation: str | None = None,
    backward_implementation: str | None = None,
) -> Any:
    """Scaled dot-product attention: softmax(softcap(scale * q kᵀ) + bias) v, over the keys that a query may see.

    A query that sees no key gives zeros, zero gradients and a log-sum-exp of -inf, or of its sink.

    Args:
        q: (batch, length, heads, head_dim).
        k: (batch, kv_length, kv_heads, head_dim), where kv_heads divides heads (grouped-query attention).
        v: Like `k`, but its head_dim may differ.
        causal: A query sees no later key.
        window: A sliding window: a query sees itself and the `window - 1` keys before it. It implies `causal`.
        segment_ids: (batch, length) integers, for packing: a query sees only keys of its own segment.
        kv_segment_ids: (batch, kv_length), if the keys' segments are not the queries'.
        branch_ids: (batch, length) integers, for a prefix that several continuations share, as in
            [prompt][answer 1][answer 2]. The prefix has 0, and the branches 1, 2, ... in each segment. Besides the
            other rules, a query sees only keys of branch 0 and of its own.
        kv_branch_ids: (batch, kv_length), if the keys' branches are not the queries'.
        positions: (batch, length) integers, with `branch_ids`. A `window` then needs them, and counts them in place
            of indices: a query sees a key only if its position less the key's is under `window`. Each branch goes on
            from the end of its prefix. Causality stays by index. Without a window they are accepted and not used.
        kv_positions: (batch, kv_length), if the keys' positions are not the queries'.
        mask: Booleans that broadcast to (batch, heads, length, kv_length); True may attend.
        bias: Floats that broadcast likewise, added after scaling and soft-capping.
        sinks: Attention sinks, (heads,): a logit that joins each softmax as it is, and has no value.
        softcap: Scores become `softcap * tanh(scores / softcap)`.
        scale: 1 / sqrt(head_dim) by default.
        q_offset: The first query's position among the keys. By default the last ones align.
        dropout: The fraction of probabilities to drop, as decided by `seed`.
        seed: An integer in [0, 2**31), or an int32 scalar array.
        return_lse: Also return the scores' log-sum-exp, (batch, length, heads), in f32 or wider.
        softmax_dtype: What the scores are rounded to before the softmax: "f32", "bf16" or "f16". Its sums are
            always f32 or wider. By default a kernel may round them to the dtype of `q`.
        implementation: A kernel's name. By default, the best that can serve the call.
        backward_implementation: Another kernel, for the gradients. It runs its own forward pass too.

    >>> import numpy as np
    >>> q = np.zeros((1, 3, 1, 1), np.float32)
    >>> attention(q, q, np.float32([2, 4, 9]).reshape(q.shape), window=2).ravel().tolist()
    [2.0, 3.0, 6.5]
    >>> branch_ids = np.array([[0, 1, 2]])
    >>> attention(q, q, np.float32([2, 4, 9]).reshape(q.shape), causal=True, branch_ids=branch_ids).ravel().tolist()
    [2.0, 3.0, 5.5]
    """
    OP.check_arrays(
        q, k, v, segment_ids, kv_segment_ids, branch_ids, kv_branch_ids, positions, kv_positions, mask, bias, sinks
    )
    _check_shapes(q, k, v)
    batch, length, heads, width = q.shape
    kv_length = k.shape[1]
    OP.check_floats("sinks", sinks, (heads,))
    # Kernels always get the segments, and the branches and positions only when those are in use.
    per_token: dict[str, Any] = {"segment_ids": None, "kv_segment_ids": None}
    per_token |= _per_token("segment_ids", segment_ids, kv_segment_ids, q, k)
    per_token |= _per_token("branch_ids", branch_ids, kv_branch_ids, q, k)
    if branch_ids is None and (positions is not None or kv_positions is not None):
        raise OP.error("positions are for a window over branches. Pass branch_ids too, or leave them out.")
    if branch_ids is not None and window is not None:
        if positions is None:
            raise OP.error("a window with branch_ids needs positions, since a branch may lie far from its prefix.")
        per_token |= _per_token("positions", positions, kv_positions, q, k)
    if mask is not None and dtype_name(mask) != "bool":
        raise OP.error(f"mask must be boolean, not {dtype_name(mask)}. Pass an additive mask as bias.")
    if bias is not None and not is_floating(bias):
        raise OP.error(f"bias must be floating, not {dtype_name(bias)}. Pass booleans as mask.")
    if (window is not None and window < 1) or (softcap is not None and softcap <= 0):
        raise OP.error(f"window and softcap must be positive or None, not {window} and {softcap}.")
    if not 0 <= dropout < 1 or (dropout > 0 and seed is None):
        raise OP.error(f"dropout must be in [0, 1) and come with a seed, not {dropout} with seed {seed}.")
    if isinstance(seed, int) and not 0 <= seed < 2**31:
        raise OP.error(f"seed must be in [0, 2**31), not {seed}.")
    if softmax_dtype is not None:
        softmax_dtype = float_name(softmax_dtype)
    if softmax_dtype == "float64":
        raise OP.error("softmax_dtype must be f32, bf16 or f16. For f64, pass q, k and v in it.")
    scores_shape = (batch, heads, length, kv_length)
    causal = causal or window is not None
    output, lse = shard_op(OP.name, _on_shard)(
        q,
        k,
        v,
        causal=causal,
        window=window,
        **per_token,
        mask=None if mask is None else OP.broadcastable("mask", mask, scores_shape),
        bias=None if bias is None else OP.broadcastable("bias", bias, scores_shape),
        sinks=sinks,
        softcap=softcap,
        scale=1 / math.sqrt(width) if scale is None else scale,
        q_offset=q_offset,
        dropout=dropout,
        seed=seed,
        return_lse=return_lse,
        softmax_dtype=softmax_dtype,
        implementation=implementation,
        backward_implementation=backward_implementation,
    )
    return (output, lse) if return_lse else output


def _on_shard(q: Array, k: Array, v: Array, *, sinks: Array | None = None, **arguments: Any) -> Any:
    """Sinks only rescale the output, so any kernel that gives the log-sum-exp serves them."""
    if sinks is None:
        return _run_kernels(q, k, v, **arguments)
    arguments["return_lse"] = True
    output, lse = _run_kernels(q, k, v, **arguments)
    return with_sinks(output, lse, sinks)


def _run_kernels(
    q: Array, k: Array, v: Array, *, implementation: str | None, backward_implementation: str | None, **arguments: Any
) -> Any:
    features = {
        name: arguments[name] is not None for name in ("window", "segment_ids", "mask", "bias", "softcap", "q_offset")
    }
    features |= {name: name in arguments for name in ("branch_ids", "positions")}
    features |= {name: bool(arguments[name]) for name in ("causal", "dropout", "return_lse")}
    features |= {"wider_values": v.shape[3] > q.shape[3], "narrower_values": v.shape[3] < q.shape[3]}
    features["unequal_lengths"] = q.shape[1] != k.shape[1]
    features["narrow_softmax"] = arguments["softmax_dtype"] in ("bfloat16", "float16")
    if arguments["q_offset"] is None:
        arguments["q_offset"] = k.shape[1] - q.shape[1]
    if backward_implementation in (None, implementation):
        return OP.run(implementation, features, q, k, v, **arguments)
    xp = namespace(q)
    differentiable = OP.run(backward_implementation, features, q, k, v, **arguments)
    if arguments["bias"] is not None:
        arguments["bias"] = xp.stop_gradient(arguments["bias"])
    output, lse = OP.run(implementation, features, *[xp.stop_gradient(x) for x in (q, k, v)], **arguments)
    output = _with_gradient(output, differentiable[0])
    lse = _with_gradient(lse, differentiable[1]) if arguments["return_lse"] else None
    return output, lse


def _with_gradient(value: Array, source: Array) -> Array:
    """Straight-through: the values of `value`, with the gradient of `source`."""
    xp = namespace(value)
    finite = xp.where(xp.isfinite(source), source, xp.zeros_like(source))
    return value + (finite - xp.stop_gradient(finite))


def _per_token(name: str, of_queries: Array | None, of_keys: Array | None, q: Array, k: Array) -> dict[str, Array]:
    """Check an argument that has an integer for each token, and its `kv_` counterpart. Return both by name, or none."""
    if of_queries is None:
        if of_keys is not None:
            raise OP.error(f"kv_{name} needs {name} for the queries.")
        return {}
    OP.check_integers(name, of_queries, tuple(q.shape[:2]))
    OP.check_integers(f"kv_{name}", of_keys, tuple(k.shape[:2]))
    if of_keys is None and q.shape[1] != k.shape[1]:
        raise OP.error(f"with {q.shape[1]} queries and {k.shape[1]} keys, {name} needs kv_{name} too.")
    return {name: of_queries, f"kv_{name}": of_queries if of_keys is None else of_keys}


def _check_shapes(q: Array, k: Array, v: Array) -> None:
    if not (q.ndim == k.ndim == v.ndim == 4):
        problem = "each must be (batch, length, heads, head_dim)"
    elif k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        problem = "they must agree in batch, q and k in head_dim, and k and v in length and heads"
    elif 0 in (*q.shape[1:], *k.shape[1:]):
        problem = "only the batch may be empty"
    elif q.shape[2] % k.shape[2]:
        problem = "the key heads (axis 2) must divide the query heads"
    elif not (q.dtype == k.dtype == v.dtype):
        raise OP.error(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    else:
        return
    raise OP.error(f"q, k and v are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}, but {problem}.")


def reference(
    q: Array,
    k: Array,
    v: Array,
    *,
    bias: Array | None,
    softcap: float | None,
    scale: float,
    q_offset: int | Array,
    dropout: float,
    seed: int | Array,
    return_lse: bool,
    softmax_dtype: str | None = None,
    branch_ids: Array | None = None,
    positions: Array | None = None,
    **visibility: Any,
) -> tuple[Array, Array | None]:
    """The output and the log-sum-exp, which a kernel may leave as None unless `return_lse`."""
    xp = namespace(q)
    dtype = q.dtype
    rows, queries, heads = (xp.arange(size, device=xp.device_of(q)) for size in q.shape[:3])
    queries = queries + q_offset
    keys = xp.arange(k.shape[1], device=xp.device_of(q))
    kv_head = heads // (q.shape[2] // k.shape[2])
    q, k, v = (xp.permute_dims(widen(x), (0, 2, 1, 3)) for x in (q, k, v))
    scores = (q @ xp.matrix_transpose(k[:, kv_head])) * scale
    if softcap is not None:
        scores = softcap * xp.tanh(scores / softcap)
    if bias is not None:
        scores = scores + xp.astype(bias, scores.dtype)
    if softmax_dtype is not None:
        rounded = xp.astype(xp.astype(scores, getattr(xp, softmax_dtype)), scores.dtype)
        scores = _with_gradient(xp.stop_gradient(rounded), scores)
    seen = visible(queries, keys, branch_ids=branch_ids, positions=positions, **visibility)
    if seen is not None:
        scores = xp.where(seen, scores, -math.inf)
    row_max = xp.stop_gradient(xp.max(scores, axis=-1, keepdims=True))
    sees_nothing = row_max == -math.inf
    weights = xp.exp(scores - xp.where(sees_nothing, 0.0, row_max))
    total = xp.where(sees_nothing, 1.0, xp.sum(weights, axis=-1, keepdims=True))
    weights = weights / total
    if dropout:
        weights = xp.where(attention_keep_mask(seed, dropout, rows, heads, queries, keys), weights / (1 - dropout), 0.0)
    output = xp.astype(xp.permute_dims(weights @ v[:, kv_head], (0, 2, 1, 3)), dtype)
    lse = (row_max + xp.log(total))[..., 0]
    return output, xp.permute_dims(lse, (0, 2, 1))


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    yield _sample(call, normal, LENGTH, heads=2, kv_heads=1)


@timed_on(OP.name)
def _typical(call: Call, normal: Normal) -> Iterator[Sample]:
    if call.features <= {"causal"}:
        yield _sample(call, normal, 8192, heads=16, kv_heads=4)  # Long, so that the device's time hides the host's.


def _sample(call: Call, normal: Normal, length: int, *, heads: int, kv_heads: int) -> Sample:
    keys = length + 16 if "unequal_lengths" in call.features else length
    v_width = call.width
    if "wider_values" in call.features:
        v_width += 16
    elif "narrower_values" in call.features:
        v_width = math.ceil(v_width / 2)
    inputs = {
        "q": normal(1, length, heads, call.width),
        "k": normal(1, keys, kv_heads, call.width),
        "v": normal(1, keys, kv_heads, v_width),
    }
    if "bias" in call.features:
        inputs["bias"] = normal(1, heads, length, keys)
    arguments = in_use(call, causal=True, window=70, softcap=3.0, q_offset=3, dropout=0.2, return_lse=True)
    if "mask" in call.features:
        arguments["mask"] = normal(length, keys) < 0.5
    if "segment_ids" in call.features:
        arguments["segment_ids"] = np.array([np.arange(length) > 9], np.int32)
        arguments["kv_segment_ids"] = np.array([np.arange(keys) > 9], np.int32)
    if "branch_ids" in call.features:
        arguments["branch_ids"], arguments["positions"] = _three_branches(length)
        arguments["kv_branch_ids"], arguments["kv_positions"] = _three_branches(keys)
    return Sample(attention, inputs, arguments | {"seed": 1})


def _three_branches(length: int) -> tuple[Array, Array]:
    """The branch ids and positions of a prefix of 50 tokens, and of branches of 40 tokens after it."""
    index = np.arange(length, dtype=np.int32)[None]
    branch_ids = np.clip((index - 10) // 40, 0, 3)
    return branch_ids, index - 40 * np.maximum(branch_ids - 1, 0)
