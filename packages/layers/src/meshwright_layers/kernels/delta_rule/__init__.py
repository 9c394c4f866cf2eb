"""The gated delta rule in chunks, for both frameworks. `chunk.py` has the algebra.

The sequence is cut into chunks, and those are grouped into *spans*. All that needs no state is computed for a whole
span at once. The backward pass saves the inputs and the state before each span, and computes the rest again.
"""

from typing import Any, NamedTuple

from meshwright import namespace
from meshwright.arrays import Array, widen
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright.kernels.scan import scan
from meshwright.kernels.segments import boundaries
from meshwright_layers.kernels.delta_rule.chunk import MIN_LOG_DECAY, Chunks


class _Options(NamedTuple):
    scale: float
    norm_eps: float  # 0 if q and k stay as they are.


class _Layout(NamedTuple):
    """The tokens of a chunk, the chunks of a span, and the dtype of the large matmuls' operands."""

    chunk: int
    span: int
    matmul_dtype: Any


def gated_delta_rule(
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
) -> tuple[Array, Array]:
    xp = namespace(q)
    options = _Options(scale, norm_eps or 0.0)
    if initial_state is None:
        shape = (q.shape[0], v.shape[2], q.shape[3], v.shape[3])
        initial_state = xp.zeros(shape, dtype=beta.dtype, device=xp.device_of(q))
    if q.shape[1] == 1:
        return _one_token(options, q[:, 0], k[:, 0], v[:, 0], log_decay[:, 0], beta[:, 0], initial_state)
    if segment_ids is not None:  # A new document is a token that forgets everything.
        log_decay = xp.where(boundaries(segment_ids)[..., None], 2 * MIN_LOG_DECAY, log_decay)
    output, state = _CHUNKED(options, q, k, v, log_decay, beta, initial_state)[:2]
    return output, state


def _one_token(
    options: _Options, q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array
) -> tuple[Array, Array]:
    """A decoding step, in which one matmul reads the state for both the query and the key."""
    xp = namespace(q)
    both = xp.repeat(xp.stack([q, k], axis=2), v.shape[1] // q.shape[1], axis=1)
    both, _ = _normalized(both, options.norm_eps)
    q = both[:, :, 0]
    k = both[:, :, 1]
    decay = xp.exp(log_decay)[..., None, None]
    read = decay * (both @ state)
    update = beta[..., None] * (widen(v) - read[:, :, 1])
    output = options.scale * (read[:, :, 0] + xp.sum(q * k, axis=-1, keepdims=True) * update)
    return xp.astype(output[:, None], v.dtype), decay * state + k[..., None] * update[:, :, None]


def _layout(q: Array) -> _Layout:
    """A CPU wants a span to stay in its cache. An accelerator wants few and large operations, on its tensor cores."""
    xp = namespace(q)
    length = int(q.shape[1])
    chunk = min(64, 1 << (length - 1).bit_length())
    is_cpu = xp.device_kind(q) == "cpu"
    chunks = -(-length // chunk)
    spans = -(-chunks // (2 if is_cpu else 16))
    matmul_dtype = q.dtype if q.dtype == xp.bfloat16 and not is_cpu else widen(q[:0]).dtype
    return _Layout(chunk, -(-chunks // spans), matmul_dtype)


def _forward(options: _Options, *arrays: Array) -> list[Array]:
    """The output, the last state, and the state before each span."""
    *tokens, initial_state = arrays
    v = tokens[2]
    xp = namespace(v)
    layout = _layout(tokens[0])

    def step(state: Array, *span: Array) -> tuple[Array, list[Array]]:
        chunks, _ = _load(options, layout, *span)
        output, next_state = chunks.forward(state)
        return next_state, [xp.astype(output, v.dtype, copy=False), state]

    # A copy, since no result of a custom op may be one of its inputs.
    state, (output, states) = scan(step, initial_state + 0, [_to_spans(layout, x) for x in tokens])
    return [_from_spans(output, v.shape[1]), state, states]


def _keep(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return results[2], *arrays[:5]


def _backward(
    options: _Options, wanted: tuple[bool, ...], grad_output: Array, grad_state: Array, states: Array, *tokens: Array
) -> list[Array]:
    q = tokens[0]
    xp = namespace(q)
    layout = _layout(q)

    def step(grad_state: Array, state: Array, grad_output: Array, *span: Array) -> tuple[Array, list[Array]]:
        chunks, to_inputs = _load(options, layout, *span)
        grad_state, (dq, dk, dv, *gates) = chunks.backward(state, widen(grad_output), grad_state)
        narrow = [xp.astype(x, q.dtype, copy=False) for x in (*to_inputs(dq, dk), dv)]
        return grad_state, [*narrow, *gates]

    spans = [_to_spans(layout, x) for x in (grad_output, *tokens)]
    grad_state, gradients = scan(step, grad_state, [states, *spans], reverse=True)
    dq, dk, dv, d_log_decay, d_beta = [_from_spans(x, q.shape[1]) for x in gradients]
    return [dq, dk, dv, d_log_decay[..., 0], d_beta[..., 0], grad_state]


_CHUNKED = CustomVJP("portable_gated_delta_rule", _Options, _forward, _backward, _keep, num_outputs=2)


def _load(
    options: _Options, layout: _Layout, q: Array, k: Array, v: Array, log_decay: Array, beta: Array
) -> tuple[Chunks, Any]:
    """A span's chunks, and the function that turns the gradients of their q and k into those of these."""
    xp = namespace(q)
    key_heads = q.shape[2]
    group = v.shape[2] // key_heads
    q, q_factor = _normalized(q, options.norm_eps)
    k, k_factor = _normalized(k, options.norm_eps)

    def to_input(gradient: Array, unit: Array, factor: Array | None) -> Array:
        if group > 1:
            gradient = xp.sum(xp.reshape(gradient, (*unit.shape[:3], group, *unit.shape[3:])), axis=3)
        if factor is None:
            return gradient
        return factor * (gradient - unit * xp.sum(unit * gradient, axis=-1, keepdims=True))

    def to_inputs(dq: Array, dk: Array) -> list[Array]:
        return [to_input(options.scale * dq, q, q_factor), to_input(dk, k, k_factor)]

    def for_each_head(x: Array) -> Array:
        return xp.repeat(x, group, axis=2) if group > 1 else x

    chunks = Chunks(for_each_head(options.scale * q), for_each_head(k), widen(v), log_decay, beta, layout.matmul_dtype)
    return chunks, to_inputs


def _normalized(x: Array, eps: float) -> tuple[Array, Array | None]:
    """`x` in f32 or wider, and unless `eps` is 0 with a norm of 1. The second result is the factor that does that."""
    xp = namespace(x)
    x = widen(x)
    if not eps:
        return x, None
    factor = 1 / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) + eps)
    return x * factor, factor


def _to_spans(layout: _Layout, x: Array) -> Array:
    """From (batch, length, heads, ...) to (spans, chunks, batch, heads, tokens, width), where a gate's width is 1.

    The padding is zeros, which leave the state alone.
    """
    xp = namespace(x)
    if x.ndim == 3:
        x = x[..., None]
    batch, length, heads, width = x.shape
    if missing := -length % (layout.span * layout.chunk):
        x = xp.concat([x, xp.zeros((batch, missing, heads, width), dtype=x.dtype, device=xp.device_of(x))], axis=1)
    spans = x.shape[1] // (layout.span * layout.chunk)
    return xp.permute_dims(xp.reshape(x, (batch, spans, layout.span, layout.chunk, heads, width)), (1, 2, 0, 4, 3, 5))


def _from_spans(x: Array, length: int) -> Array:
    xp = namespace(x)
    spans, chunks, batch, heads, tokens, width = x.shape
    x = xp.reshape(xp.permute_dims(x, (2, 0, 1, 4, 3, 5)), (batch, spans * chunks * tokens, heads, width))
    return x[:, :length]
