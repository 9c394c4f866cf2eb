"""The gated delta rule: linear attention that forgets and overwrites (Yang et al., 2024, arXiv:2412.06464)."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshwright.arrays import Array, dtype_name, namespace, widen
from meshwright.descriptions import Call
from meshwright.kernels.comparison import Sample
from meshwright.kernels.dispatch import Op
from meshwright.kernels.first_use import LENGTH, Normal, checked_on, in_use
from meshwright.kernels.scan import scan
from meshwright.kernels.segments import boundaries
from meshwright.runtime.run import shard_op

_STATE = ("batch", "heads", "key_dim", "value_dim")
OP = Op(
    "gated_delta_rule",
    {
        "q": ("batch", "length", "kv_heads", "key_dim"),
        "k": ("batch", "length", "kv_heads", "key_dim"),
        "v": ("batch", "length", "heads", "value_dim"),
        "log_decay": ("batch", "length", "heads"),
        "beta": ("batch", "length", "heads"),
        "segment_ids": ("batch", "length"),
        "initial_state": _STATE,
        "output": ("batch", "length", "heads", "value_dim"),
        "state": _STATE,
    },
    crosses_shards=True,
)
# What transformers and flash-linear-attention add to the squared norms of q and k.
_NORM_EPS = 1e-6


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    *,
    segment_ids: Array | None = None,
    initial_state: Array | None = None,
    return_state: bool = False,
    scale: float | None = None,
    normalize: bool = False,
    implementation: str | None = None,
) -> Any:
    """The gated delta rule of Gated DeltaNet. Each head has a state S of (key_dim, value_dim), and for each token:

        S = exp(log_decay) * S
        S = S + beta * k (v - kᵀ S)
        output = scale * qᵀ S

    So a token with `beta` 0 and `log_decay` 0 leaves the state alone. The output has the shape and dtype of `v`.

    Args:
        q: (batch, length, key_heads, key_dim).
        k: Like `q`. The recurrence is stable while `beta` times a key's squared norm is at most 2.
        v: (batch, length, heads, value_dim), where key_heads divides heads. Neighbouring heads share a key head.
        log_decay: (batch, length, heads), at most 0. Keep it in f32.
        beta: (batch, length, heads): how much of the value replaces what the state has for the key.
        segment_ids: (batch, length) integers, for packing: the state is zeroed wherever the id changes.
        initial_state: The state before the first token, (batch, heads, key_dim, value_dim). By default, zeros.
        return_state: Also return the state after the last token, in f32 or wider.
        scale: 1 / sqrt(key_dim) by default.
        normalize: First divide `q` and `k` by their L2 norms, as x / sqrt(sum(x²) + 1e-6).
        implementation: A kernel's name. By default, the best that can serve the call.

    >>> import numpy as np
    >>> ones = np.ones((1, 3, 1, 1), np.float32)
    >>> gates = {"log_decay": 0 * ones[..., 0], "beta": 0.5 * ones[..., 0]}
    >>> gated_delta_rule(ones, ones, 8 * ones, **gates, segment_ids=np.array([[1, 1, 2]])).ravel().tolist()
    [4.0, 6.0, 4.0]
    """
    OP.check_arrays(q, k, v, log_decay, beta, segment_ids, initial_state)
    _check_shapes(q, k, v)
    batch, length, heads, value_dim = v.shape
    key_dim = q.shape[3]
    OP.check_floats("log_decay", log_decay, (batch, length, heads))
    OP.check_floats("beta", beta, (batch, length, heads))
    OP.check_floats("initial_state", initial_state, (batch, heads, key_dim, value_dim))
    OP.check_integers("segment_ids", segment_ids, (batch, length))
    xp = namespace(q)
    wide = xp.float64 if dtype_name(q) == "float64" else xp.float32
    output, state = shard_op(OP.name, _on_shard)(
        q,
        k,
        v,
        xp.astype(log_decay, wide, copy=False),
        xp.astype(beta, wide, copy=False),
        segment_ids,
        None if initial_state is None else xp.astype(initial_state, wide, copy=False),
        scale=1 / math.sqrt(key_dim) if scale is None else float(scale),
        norm_eps=_NORM_EPS if normalize else None,
        return_state=bool(return_state),
        implementation=implementation,
    )
    return (output, state) if return_state else output


def _on_shard(*arrays: Any, implementation: str | None, **options: Any) -> Any:
    q, _, v, _, _, segment_ids, initial_state = arrays
    features = {
        "segment_ids": segment_ids is not None,
        "initial_state": initial_state is not None,
        "return_state": options["return_state"],
        "normalize": options["norm_eps"] is not None,
        "one_token": q.shape[1] == 1,
        "wider_values": v.shape[3] > q.shape[3],
    }
    output, state = OP.run(implementation, features, *arrays, **options)
    return output, (state if options["return_state"] else None)


def _check_shapes(q: Array, k: Array, v: Array) -> None:
    if not (q.ndim == k.ndim == v.ndim == 4):
        problem = "each must be (batch, length, heads, head_dim)"
    elif q.shape != k.shape or q.shape[:2] != v.shape[:2]:
        problem = "q and k must have one shape, and v their batch and length"
    elif 0 in (*q.shape[1:], *v.shape[1:]):
        problem = "only the batch may be empty"
    elif v.shape[2] % q.shape[2]:
        problem = "the key heads (axis 2) must divide the value heads"
    elif not (q.dtype == k.dtype == v.dtype):
        raise OP.error(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    else:
        return
    raise OP.error(f"q, k and v are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}, but {problem}.")


def reference(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    segment_ids: Array | None,
    initial_state: Array | None,
    *,
    scale: float,
    norm_eps: float | None,
    return_state: bool,
) -> tuple[Array, Array | None]:
    """The output and the last state, which a kernel may leave as None unless `return_state`.

    The gates and the initial state are in f32, or in f64 with `q`. `norm_eps` is None if q and k stay as they are.
    """
    xp = namespace(q)
    batch, _, heads, value_dim = v.shape

    def for_each_head(x: Array) -> Array:
        x = widen(x)
        if norm_eps is not None:
            x = x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) + norm_eps)
        return xp.repeat(x, heads // x.shape[2], axis=2)

    def step(state: Array, q: Array, k: Array, v: Array, decay: Array, beta: Array) -> tuple[Array, list[Array]]:
        state = decay[..., None, None] * state
        correction = beta[..., None] * (v - xp.sum(k[..., None] * state, axis=-2))
        state = state + k[..., None] * correction[..., None, :]
        return state, [scale * xp.sum(q[..., None] * state, axis=-2)]

    decay = xp.exp(log_decay)
    if segment_ids is not None:
        decay = xp.where(boundaries(segment_ids)[..., None], 0.0, decay)
    if initial_state is None:
        initial_state = xp.zeros((batch, heads, q.shape[3], value_dim), dtype=decay.dtype, device=xp.device_of(q))
    tokens = [xp.moveaxis(x, 1, 0) for x in (for_each_head(q), for_each_head(k), widen(v), decay, beta)]
    state, (output,) = scan(step, initial_state, tokens)
    return xp.astype(xp.moveaxis(output, 0, 1), v.dtype), state


@checked_on(OP.name)
def _samples(call: Call, normal: Normal) -> Iterator[Sample]:
    length = 1 if "one_token" in call.features else LENGTH
    value_dim = call.width + 16 if "wider_values" in call.features else call.width
    inputs = {
        "q": normal(1, length, 1, call.width),
        "k": normal(1, length, 1, call.width) / math.sqrt(call.width),
        "v": normal(1, length, 2, value_dim),
        "log_decay": -0.05 * np.abs(normal(1, length, 2)),
        "beta": 1 / (1 + np.exp(normal(1, length, 2))),
    }
    inputs |= in_use(call, initial_state=normal(1, 2, call.width, value_dim))
    segment_ids = np.array([np.arange(length) > 9], np.int32)
    yield Sample(gated_delta_rule, inputs, in_use(call, segment_ids=segment_ids, return_state=True, normalize=True))
